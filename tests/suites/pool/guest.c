// The first process of the guest that is cloned. It fills its memory with a known sequence, and then
// answers one line on each vsock stream:
//
//   check     the number of words that are not what they should be
//   write N   makes the first MiB the sequence of N, and checks
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#define WORDS ((8 << 20) / 8)
#define OWN_WORDS ((1 << 20) / 8)

static volatile uint64_t memory[WORDS];
static unsigned own;

static uint64_t expected(uint64_t at)
{
	return (at + 1) * 0x9e3779b97f4a7c15 + (at < OWN_WORDS ? own : 0);
}

static void fill(uint64_t words)
{
	for (uint64_t at = 0; at < words; at++)
		memory[at] = expected(at);
}

int main(void)
{
	struct sockaddr_vm address = { .svm_family = AF_VSOCK, .svm_port = 80, .svm_cid = VMADDR_CID_ANY };
	int listener = socket(AF_VSOCK, SOCK_STREAM, 0);

	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) || listen(listener, 1))
		return 1;
	fill(WORDS);
	dprintf(1, "the guest is ready\n");
	for (;;) {
		int stream = accept(listener, NULL, NULL);
		char line[32] = "";
		uint64_t wrong = 0;

		for (size_t at = 0; at < sizeof(line) - 1; at++)
			if (read(stream, &line[at], 1) != 1 || line[at] == '\n')
				break;
		if (sscanf(line, "write %u", &own) == 1)
			fill(OWN_WORDS);
		for (uint64_t at = 0; at < WORDS; at++)
			wrong += memory[at] != expected(at);
		dprintf(stream, "%lu wrong, own %u\n", wrong, own);
		close(stream);
	}
}
