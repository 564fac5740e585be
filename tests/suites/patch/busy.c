/* A library, a program that has it and itself patched while its threads call both, and the two fixes. */
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

int in_library(const char *text);
int in_program(void);

#if defined(LIBRARY)

int base = 10;

int in_library(const char *text)
{
	return base + strtol(text, NULL, 10);
}

#elif defined(LIBRARY_FIX)

/* The program has the copy of this that counts. */
extern int base;
static volatile int factor = 2;

int in_library(const char *text)
{
	return base + factor * strtol(text, NULL, 10);
}

#elif defined(PROGRAM_FIX)

int in_program(void)
{
	return 2;
}

#else

/* Threads spend much of their time in its first five bytes, and crash if they go on from there. */
asm(".text; .globl in_program; .type in_program, @function; in_program:"
    "pause; push %rax; pop %rax; pause; mov $1, %eax; ret; .size in_program, . - in_program");

extern int base;
static int channel[2];

static void *spin(void *unused)
{
	for (;;) {
		int library = in_library("1"), program = in_program();

		assert((library == 21 || library == 22) && (program == 1 || program == 2));
	}
}

static void *wait_for_a_byte(void *unused)
{
	char byte;

	assert(read(channel[0], &byte, 1) == 1);
	return NULL;
}

static void on_alarm(int signal)
{
	for (volatile int count = 0; count < 50000; count++)
		;
}

static void patch(const char *agent, const char *verb, int library, int program)
{
	char *command;
	int status;

	assert(asprintf(&command, "'%1$s' %2$s libbusy.so.patch && '%1$s' %2$s busy.patch", agent, verb) > 0);
	assert(system(command) == 0);
	assert(in_library("1") == library && in_program() == program);
	if (!fork())
		_exit(in_library("1") != library || in_program() != program);
	assert(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv)
{
	struct itimerval often = { { 0, 1000 }, { 0, 1000 } };
	pthread_t thread;
	sigset_t alarm;

	base = 20;
	assert(pipe(channel) == 0);
	signal(SIGALRM, on_alarm);
	pthread_create(&thread, NULL, spin, NULL);
	pthread_create(&thread, NULL, spin, NULL);
	sigemptyset(&alarm);
	sigaddset(&alarm, SIGALRM);
	pthread_sigmask(SIG_BLOCK, &alarm, NULL);
	pthread_create(&thread, NULL, wait_for_a_byte, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	for (int round = 0; round < 30; round++) {
		patch(argv[1], "apply", 22, 2);
		patch(argv[1], "revert", 21, 1);
	}
	assert(write(channel[1], "", 1) == 1 && pthread_join(thread, NULL) == 0);
	puts("all is well");
}

#endif
