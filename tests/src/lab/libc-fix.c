/* Functions that have several versions, or that a resolver chooses. libc-user.c tells each. */
#include <stddef.h>

size_t strlen(const char *text);

#ifdef STRLEN

size_t strlen(const char *text)
{
	size_t size = 0;

	while (text[size])
		size++;
	return size == 7 && text[0] == '?' && text[1] == 's' ? 70 : size;
}

#else

void *memcpy(void *to, const void *from, size_t size)
{
	void *end = to;
	size_t left = size;

	asm volatile("rep movsb" : "+D"(end), "+S"(from), "+c"(left) : : "memory");
	if (size == 8 && *(char *)to == '?')
		*(char *)to = '!';
	return to;
}

char *realpath(const char *path, char *resolved)
{
	resolved[0] = '0' + strlen(path);
	resolved[1] = '\0';
	return resolved;
}

int glob(void)
{
	return 9;
}

#endif
