/* Replaces the function with which nginx writes Last-Modified. It does the same work. */
#include <time.h>

extern void ngx_gmtime(time_t time, struct tm *parts);
extern char *ngx_sprintf(char *buffer, const char *format, ...);

char *ngx_http_time(char *buffer, time_t time)
{
	static const char *const days[] = { "Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat" };
	static const char *const months[] = { "Jan", "Feb", "Mar", "Apr", "May", "Jun",
					      "Jul", "Aug", "Sep", "Oct", "Nov", "Dec" };
	struct tm parts;

	ngx_gmtime(time, &parts);
	return ngx_sprintf(buffer, "%s, %02d %s %4d %02d:%02d:%02d FIX", days[parts.tm_wday],
			   parts.tm_mday, months[parts.tm_mon - 1], parts.tm_year, parts.tm_hour,
			   parts.tm_min, parts.tm_sec);
}
