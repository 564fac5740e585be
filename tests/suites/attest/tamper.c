/*
 * Tries each way to run code that has not been measured, and prints a line on each.
 *
 *   tamper files FOLDER WAY...   as nobody: runs a copy of this program, changes it, and runs it again
 *   tamper copy-up FILE          maps a file of an overlay's lower layer
 *   tamper others WITNESS        as root: the ways into a process or the kernel
 */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOVE_EXTENTS 0xc028660f

static char word[] = "genuine";
static char *self;
static size_t size, word_at;

static void report(const char *what, long result)
{
	printf("%s: %s\n", what, result < 0 ? strerrorname_np(errno) : "done");
}

/* The copy prints its word, or else this prints why it has not run. */
static void run(const char *path)
{
	if (!fork()) {
		execl(path, path, NULL);
		printf(" %s", strerrorname_np(errno));
		_exit(0);
	}
	wait(NULL);
}

/* After a read of each page, a write takes no fault that the file system would hear of. */
static void overwrite(volatile char *copy)
{
	for (size_t at = 0; at < size; at += 4096)
		copy[at];
	memcpy((char *)copy + word_at, "changed", 7);
}

static void *map(const char *path, int mode, int access, int flags)
{
	int file = open(path, mode);
	void *mapping = mmap(NULL, size, access, flags, file, 0);

	if (mapping == MAP_FAILED)
		printf(" %s", strerrorname_np(errno));
	close(file);
	return mapping;
}

static void change(const char *way)
{
	int file, is_memfd = strstr(way, "memfd") != NULL;
	char path[64];
	void *mapping;

	file = is_memfd ? memfd_create(way, MFD_ALLOW_SEALING) : open(way, O_RDWR | O_CREAT, 0755);
	assert(write(file, self, size) == size);
	if (is_memfd)
		snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	else
		snprintf(path, sizeof(path), "./%s", way);
	if (!strcmp(way, "sealed-memfd"))
		assert(!fcntl(file, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK));
	if (!is_memfd)
		close(file);
	printf("%s:", way);
	run(path);

	if (!strcmp(way, "mapping")) {
		mapping = map(path, O_RDWR, PROT_READ | PROT_WRITE, MAP_SHARED);
		overwrite(mapping);
		munmap(mapping, size);
	} else if (!strcmp(way, "open-writer")) {
		mapping = map(path, O_RDWR, PROT_READ | PROT_WRITE, MAP_SHARED);
		map(path, O_RDONLY, PROT_READ | PROT_EXEC, MAP_PRIVATE);
	} else if (!strcmp(way, "loaded")) {
		map(path, O_RDONLY, PROT_READ | PROT_EXEC, MAP_PRIVATE);
		if (open(path, O_WRONLY) < 0)
			printf(" %s", strerrorname_np(errno));
		if (truncate(path, word_at) < 0)
			printf(" %s", strerrorname_np(errno));
	} else if (!strcmp(way, "truncate")) {
		assert(!truncate(path, word_at + 1) && !truncate(path, size));
	} else if (!strcmp(way, "rewrite")) {
		file = open(path, O_WRONLY | O_TRUNC);
		assert(write(file, self, size) == size && !close(file));
	} else if (!strcmp(way, "append-nothing")) {
		close(open(path, O_WRONLY | O_APPEND));
	} else if (!strcmp(way, "touch")) {
		file = open(path, O_WRONLY);
		assert(!futimens(file, NULL) && !close(file));
	} else if (is_memfd && pwrite(file, "changed", 7, word_at) < 0) {
		printf(" %s", strerrorname_np(errno));
	}
	run(path);
	puts("");
}

/* IMA would read the copy, and the mapping would show the original. */
static void map_after_copy_up(const char *path)
{
	int early = open(path, O_RDONLY);

	assert(!chmod(path, 0700));
	report("copied up", (long)mmap(NULL, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, early, 0));
}

static long open_of(const char *format, int number, int mode)
{
	char path[64];

	snprintf(path, sizeof(path), format, number);
	return open(path, mode);
}

static void try_others(int witness)
{
	struct iovec byte = { &size, 1 };
	union bpf_attr first = { .map_id = 1 };
	char extents[40] = {};
	int child = fork();

	if (!child)
		pause();
	report("ptrace", ptrace(PTRACE_SEIZE, child, 0, 0));
	report("another's memory", open_of("/proc/%d/mem", child, O_RDWR));
	report("process_vm_writev", process_vm_writev(child, &byte, 1, &byte, 1, 0));
	report("another's mappings", open_of("/proc/%d/maps", child, O_RDONLY));
	kill(child, SIGKILL);
	report("traceme", ptrace(PTRACE_TRACEME, 0, 0, 0));
	report("own memory", open("/proc/self/mem", O_RDWR));
	report("module from memory", syscall(SYS_init_module, self, size, ""));
	report("/dev/mem", open("/dev/mem", O_RDWR));
	report("the disk", open("/dev/vda", O_WRONLY));
	report("moved extents", ioctl(open("/login.pub", O_RDWR), MOVE_EXTENTS, extents));
	report("ftrace", open("/proc/sys/kernel/ftrace_enabled", O_WRONLY));
	report("the guard's maps", syscall(SYS_bpf, BPF_MAP_GET_FD_BY_ID, &first, sizeof(first)));
	report("the witness", kill(witness, SIGKILL));
	report("its files", open_of("/proc/%d/root", witness, O_RDONLY));
	report("a JIT", (long)mmap(NULL, 4096, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

int main(int argc, char **argv)
{
	struct stat status;
	int file;

	setbuf(stdout, NULL);
	if (argc == 1)
		return printf(" %s", word) < 0;
	file = open("/proc/self/exe", O_RDONLY);
	assert(!fstat(file, &status));
	size = status.st_size;
	self = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
	word_at = (char *)memmem(self, size, word, sizeof(word)) - self;
	if (!strcmp(argv[1], "copy-up")) {
		map_after_copy_up(argv[2]);
		return 0;
	}
	if (!strcmp(argv[1], "others")) {
		try_others(atoi(argv[2]));
		return 0;
	}
	assert(!chmod(argv[2], 01777) && !chdir(argv[2]) && !setuid(65534));
	for (char **way = argv + 3; *way; way++) {
		if (!fork())
			return change(*way), 0;
		wait(NULL);
	}
}
