/* An ordinary UCP program that checks what an implementation could get wrong. It knows nothing of nearwire.
 * Each part runs in two fresh processes, and its name is printed once both have passed. Arguments choose parts. */
#include "calls.h"
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define PORTABLE(name) {#name, name, 1}
#define NAMED(name) {#name, name, 0}

/* UCX's own shared memory passes the portable parts. The others run only when they are named. */
static const struct part {
    const char *name;
    void (*run)(void);
    int is_portable;
} parts[] = {PORTABLE(tags),  PORTABLE(requests), PORTABLE(datatypes), PORTABLE(active),  PORTABLE(streams),
             PORTABLE(rma),   PORTABLE(atomics),  PORTABLE(wakeup),    PORTABLE(threads), PORTABLE(closing),
             PORTABLE(realm), NAMED(death),       NAMED(force),        NAMED(ordering),   NAMED(listeners),
             NAMED(flushes),  NAMED(foreign),     NAMED(gpu),          {"gpu-faults", gpu_faults, 0}};

int side = -1, other, channel;
static const char *running = "calls";

_Noreturn void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s, side %d, %s, line %d: %s\n", running, side, file, line, condition);
    _exit(1);
}

static pid_t spawn(const struct part *part, int number, const int sockets[2]) {
    pid_t parent = getpid(), child = fork();
    CHECK(child >= 0);
    if (child > 0) return child;
    /* A side that hangs must not outlive a parent that is killed for it. */
    CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent);
    side = number, other = !number, channel = sockets[side];
    close(sockets[other]);
    part->run();
    if (context) stop();
    exit(0);
}

static void run(const struct part *part) {
    int sockets[2];
    running = part->name;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    pid_t sides[2] = {spawn(part, 0, sockets), spawn(part, 1, sockets)};
    close(sockets[0]), close(sockets[1]);
    for (int left = 2; left > 0; left--) {
        int status;
        pid_t ended = wait(&status);
        CHECK(ended > 0);
        int number = ended == sides[1], signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
        if (part->run == death && number == 1 ? signal == SIGKILL : status == 0) continue;
        if (signal) fprintf(stderr, "%s, side %d: %s\n", running, number, strsignal(signal));
        if (left == 2) kill(sides[!number], SIGKILL), wait(NULL);
        exit(1);
    }
    printf("@%s\n", part->name), fflush(stdout);
}

int main(int count, char **words) {
    make_patterns();
    for (size_t at = 0; count == 1 && at < COUNT(parts); at++)
        if (parts[at].is_portable) run(&parts[at]);
    for (int word = 1; word < count; word++) {
        size_t at = 0;
        while (at < COUNT(parts) && strcmp(words[word], parts[at].name) != 0) at++;
        if (at == COUNT(parts)) return fprintf(stderr, "there is no part called %s\n", words[word]), 1;
        run(&parts[at]);
    }
    return 0;
}
