/* Says, from inside a guest, which of the test patches it can see. Anything else prints FAULT. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void check(int holds, const char *what)
{
	if (!holds) {
		printf("FAULT: %s (%m)\n", what);
		exit(1);
	}
}

/* A digit for each kind: a function, an inlined one, and new data. */
static int kernel_patches(void)
{
	static long last_count;
	int function = syscall(SYS_getppid) / 100000;
	int inlined = setpriority(PRIO_PROCESS, 0, 1) < 0;
	long mask = syscall(SYS_umask, 0123), count = mask >> 9;

	check(!inlined || errno == EPERM, "setpriority");
	check((mask & 0777) == 0123, "umask");
	check(!count || count > last_count, "the patch's counter went back");
	last_count = count ?: last_count;
	return function * 100 + inlined * 10 + !!count;
}

/* The patch's mark in the reply, or zero. Every 64th request is on a new connection. */
static int request(void)
{
	static const char get[] = "GET /page HTTP/1.1\r\nHost: guest\r\n\r\n";
	static const char *marks[] = { " GMT\r\nConnection", " FIX\r\nConnection", " FX2\r\nConnection" };
	static int server = -1, count;
	struct sockaddr_in address = { AF_INET, htons(80), { htonl(INADDR_LOOPBACK) } };
	char reply[1024] = "";

	if (count++ % 64 == 0) {
		close(server);
		server = socket(AF_INET, SOCK_STREAM, 0);
		check(!connect(server, (void *)&address, sizeof(address)), "connect");
	}
	check(write(server, get, strlen(get)) > 0, "write");
	for (int size = 0, more; !strstr(reply, "the page\n"); size += more)
		check((more = read(server, reply + size, sizeof(reply) - 1 - size)) > 0, "read");
	check(!strncmp(reply, "HTTP/1.1 200", 12), reply);
	for (int mark = 0; mark < 3; mark++)
		if (strstr(reply, marks[mark]))
			return mark;
	check(0, reply);
	return -1;
}

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	int (*look)(void) = strcmp(argv[1], "nginx") ? kernel_patches : request;

	setlinebuf(stdout);
	setpriority(PRIO_PROCESS, 0, 1);
	syscall(SYS_umask, 0123);
	if (!strcmp(argv[1], "efault")) {
		/* A copy out, a string in, a word in and a word out. */
		check(syscall(SYS_uname, 8) < 0 && errno == EFAULT, "uname");
		check(syscall(SYS_chdir, 8) < 0 && errno == EFAULT, "chdir");
		check(syscall(SYS_futex, 8, 0, 0, 0) < 0 && errno == EFAULT, "futex");
		check(syscall(SYS_time, 8) < 0 && errno == EFAULT, "time");
		puts("EFAULT");
	} else if (!strcmp(argv[1], "starts")) {
		/* Seconds for each run of a program. */
		double start = now();
		int count = atoi(argv[3]), status;

		for (int run = 0; run < count; run++) {
			if (!vfork()) {
				close(1);
				_exit(execlp(argv[2], argv[2], NULL));
			}
			check(wait(&status) > 0 && !status, argv[2]);
		}
		printf("%f\n", (now() - start) / count);
	} else if (argc == 2) {
		printf("%03d\n", look());
	} else if (!strcmp(argv[2], "rate")) {
		double start = now();
		int count = 0;

		for (; now() < start + atof(argv[3]); count++)
			look();
		printf("%f\n", count / (now() - start));
	} else {
		/* For ever, with a line at each change. */
		for (int last = -1, seen;; last = seen)
			if ((seen = look()) != last)
				printf("%s=%03d\n", argv[2], seen);
	}
}
