// page-server SOCKET FILE: serves one monitor's page faults from a memory file, by Firecracker's
// handshake. It knows one region.
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <linux/userfaultfd.h>

static unsigned long field(const char *json, const char *name) {
    const char *found = strstr(json, name);
    if (!found) errx(1, "no %s in %s", name, json);
    return strtoul(found + strlen(name), NULL, 10);
}

int main(int count, char **words) {
    if (count != 3) errx(2, "usage: page-server SOCKET FILE");
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, words[1], sizeof address.sun_path - 1);
    int listener = socket(AF_UNIX, SOCK_STREAM, 0), file = open(words[2], O_RDONLY), faults;
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) err(1, "listen");
    dprintf(1, "listening\n");

    char json[1024] = "", control[CMSG_SPACE(sizeof faults)];
    struct iovec text = {json, sizeof json - 1};
    struct msghdr message = {.msg_iov = &text, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    if (recvmsg(accept(listener, NULL, NULL), &message, 0) <= 0 || !message.msg_controllen) err(1, "handshake");
    memcpy(&faults, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof faults);
    unsigned long base = field(json, "\"base_host_virt_addr\":"), offset = field(json, "\"offset\":");
    dprintf(1, "size %lu page %lu\n", field(json, "\"size\":"), field(json, "\"page_size\":"));

    static char page[4096];
    struct pollfd readable = {faults, POLLIN, 0};
    struct uffd_msg event;
    while (poll(&readable, 1, -1) > 0) {
        if (read(faults, &event, sizeof event) <= 0 || event.event != UFFD_EVENT_PAGEFAULT) continue;
        struct uffdio_copy copy = {.dst = event.arg.pagefault.address & ~4095UL, .src = (unsigned long)page, .len = 4096};
        if (pread(file, page, 4096, offset + copy.dst - base) != 4096) err(1, "read");
        struct uffdio_range again = {copy.dst, 4096};
        if (ioctl(faults, UFFDIO_COPY, &copy)) ioctl(faults, UFFDIO_WAKE, &again);
    }
}
