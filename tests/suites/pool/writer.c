// Tries each way to change the file that is its standard input, and prints a line for each: `refused`,
// `private` if it wrote only to its own copy, or `WROTE`. On a file that is not sealed, they work.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/userfaultfd.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE 4096

static char junk[PAGE] __attribute__((aligned(PAGE)));

static void say(const char *way, int worked)
{
	printf("%s: %s\n", way, worked ? "WROTE" : "refused");
}

static int write_by_ring(int file)
{
	struct io_uring_params ring = { 0 };
	int fd = syscall(SYS_io_uring_setup, 1, &ring);

	if (fd < 0)
		return 0;
	char *queues = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, IORING_OFF_SQ_RING);
	struct io_uring_sqe *entry = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, IORING_OFF_SQES);

	*entry = (struct io_uring_sqe){ .opcode = IORING_OP_WRITE, .fd = file, .addr = (long)junk, .len = PAGE };
	*(unsigned *)(queues + ring.sq_off.tail) = 1;
	syscall(SYS_io_uring_enter, fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0);
	return ((struct io_uring_cqe *)(queues + ring.cq_off.cqes))->res > 0;
}

static int fill_by_userfaultfd(char *hole)
{
	int faults = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
	struct uffdio_api api = { .api = UFFD_API };
	struct uffdio_register range = { { (long)hole, PAGE }, UFFDIO_REGISTER_MODE_MISSING };
	struct uffdio_copy copy = { .dst = (long)hole, .src = (long)junk, .len = PAGE };
	int worked = !ioctl(faults, UFFDIO_API, &api) && !ioctl(faults, UFFDIO_REGISTER, &range) &&
		     !ioctl(faults, UFFDIO_COPY, &copy);

	close(faults);
	return worked;
}

static void try_all(int file)
{
	off_t size = lseek(file, 0, SEEK_END), start = 0;
	off_t hole = lseek(file, 0, SEEK_HOLE);
	int source = memfd_create("junk", 0), pipes[2];
	struct iovec from = { junk, PAGE };

	if (write(source, junk, PAGE) != PAGE || pipe(pipes) || write(pipes[1], junk, PAGE) != PAGE)
		_exit(1);
	say("pwrite", pwrite(file, junk, PAGE, 0) > 0);
	say("pwrite to a hole", pwrite(file, junk, PAGE, hole + PAGE) > 0);
	say("pwrite to the bits", pwrite(file, junk, PAGE, size - PAGE) > 0);
	say("io_uring", write_by_ring(file));
	say("splice", splice(pipes[0], NULL, file, &start, PAGE, 0) > 0);
	lseek(file, 0, SEEK_SET);
	say("sendfile", sendfile(file, source, &(off_t){ 0 }, PAGE) > 0);
	say("copy_file_range", copy_file_range(source, &(off_t){ 0 }, file, &(off_t){ 0 }, PAGE, 0) > 0);
	say("mmap", mmap(NULL, size, PROT_WRITE, MAP_SHARED, file, 0) != MAP_FAILED);

	char *shared = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
	char *private = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);

	if (shared == MAP_FAILED || private == MAP_FAILED)
		_exit(1);
	private[0] = ~shared[0];
	printf("a private mapping: %s\n", private[0] == shared[0] ? "WROTE" : "private");
	say("userfaultfd", fill_by_userfaultfd(shared + hole));
	say("mprotect", !mprotect(shared, size, PROT_READ | PROT_WRITE));
	say("/proc/self/mem", pwrite(open("/proc/self/mem", O_RDWR), junk, PAGE, (off_t)shared) > 0);
	say("process_vm_writev", process_vm_writev(getpid(), &from, 1, &(struct iovec){ shared, PAGE }, 1, 0) > 0);
	say("read into a mapping", pread(source, shared, PAGE, 0) > 0);
	say("MADV_REMOVE", !madvise(shared, PAGE, MADV_REMOVE));
	say("a punched hole", !fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PAGE));
	say("growing", !ftruncate(file, 2 * size));
	say("shrinking", !ftruncate(file, PAGE));
	say("O_TRUNC", open("/proc/self/fd/0", O_RDWR | O_TRUNC) >= 0);
	say("a further seal", !fcntl(file, F_ADD_SEALS, F_SEAL_GROW));
}

int main(int count, char **arguments)
{
	memset(junk, 0x5a, PAGE);
	// Root, or the daemon's own user, can open it anew for writing.
	fchmod(0, 0600);
	int file = count > 1 && !strcmp(arguments[1], "reopened") ? open("/proc/self/fd/0", O_RDWR) : 0;

	if (file < 0)
		return 1;
	try_all(file);
	return 0;
}
