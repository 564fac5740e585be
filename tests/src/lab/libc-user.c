/* Says which functions of the C library are patched. With an argument it goes on, and writes to that file. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void *old_memcpy(void *to, const void *from, size_t size);
asm(".symver old_memcpy, memcpy@GLIBC_2.2.5");

static void look(FILE *output)
{
	char copy[8], moved[8], old[8], path[4096];
	glob_t found;

	memcpy(copy, "?memcpy", 8);
	memmove(moved, "?memcpy", 8);
	old_memcpy(old, "?memcpy", 8);
	fprintf(output, "%s %s %s %zu %s %d\n", copy, moved, old, strlen("?strlen"),
		realpath("/bin", path), glob("/bin", 0, NULL, &found));
	fclose(output);
}

int main(int argc, char **argv)
{
	if (argc == 1)
		look(stdout);
	/* The file is a FIFO, so each look waits for a reader. */
	for (; argc > 1; sleep(1))
		look(fopen(argv[1], "w"));
}
