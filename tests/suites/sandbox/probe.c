/* What BusyBox cannot do. `probe` sends back each datagram on port 69. `probe FILE` locks the file,
 * and changes its first byte through a shared mapping. */
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>

int main(int count, char **arguments)
{
	if (count == 2) {
		int file = open(arguments[1], O_RDWR);
		struct flock lock = {.l_type = F_WRLCK};
		char *bytes = mmap(0, 1, PROT_WRITE, MAP_SHARED, file, 0);
		if (bytes == MAP_FAILED || fcntl(file, F_SETLK, &lock))
			return 1;
		bytes[0] = 'M';
		return msync(bytes, 1, MS_SYNC) != 0;
	}
	int udp = socket(AF_INET, SOCK_DGRAM, 0);
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(69)};
	socklen_t size = sizeof address;
	static char data[1 << 16];
	if (bind(udp, (void *)&address, size))
		return 1;
	for (;;) {
		ssize_t length = recvfrom(udp, data, sizeof data, 0, (void *)&address, &size);
		sendto(udp, data, length, 0, (void *)&address, size);
	}
}
