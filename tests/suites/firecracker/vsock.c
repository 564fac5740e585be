// vsock call|answer PORT COMMAND: runs a shell command on one stream to or from the host.
// `answer` returns as soon as it listens.
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

int main(int count, char **words) {
    if (count != 4) errx(2, "usage: vsock call|answer PORT COMMAND");
    int calls = strcmp(words[1], "call") == 0, stream = socket(AF_VSOCK, SOCK_STREAM, 0);
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK,
        .svm_port = atoi(words[2]),
        .svm_cid = calls ? VMADDR_CID_HOST : VMADDR_CID_ANY,
    };
    if ((calls ? connect : bind)(stream, (struct sockaddr *)&address, sizeof address)) err(1, "%s", words[1]);
    if (!calls) {
        if (listen(stream, 1)) err(1, "listen");
        if (fork()) return 0;
        stream = accept(stream, NULL, NULL);
    }
    if (dup2(stream, 0) < 0 || dup2(stream, 1) < 0) err(1, "dup2");
    execl("/bin/sh", "sh", "-c", words[3], NULL);
    err(1, "sh");
}
