/* A double for the checkpoint calls of NVIDIA's driver, with its rules on the order of calls.
 * A process's state is the file named for it in $FAKE_CUDA. Calls are added to `calls` there, and
 * the files `fail` and `hang` make a checkpoint do so. A checkpoint takes the process out of the
 * folder `ledger`, which the double for NVML reads. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { RUNNING, LOCKED, CHECKPOINTED };
enum { INVALID_VALUE = 1, ILLEGAL_STATE = 401, NOT_SUPPORTED = 801 };

static int state_of(int pid) {
    char name[16];
    int state = RUNNING;
    snprintf(name, sizeof name, "%d", pid);
    FILE *file = fopen(name, "r");
    if (file) {
        state = fgetc(file) - '0';
        fclose(file);
    }
    return state;
}

static int move(const char *verb, int pid, int from, int to) {
    char name[16];
    if (state_of(pid) != from) return ILLEGAL_STATE;
    snprintf(name, sizeof name, "%d", pid);
    FILE *state = fopen(name, "w"), *calls = fopen("calls", "a");
    fprintf(state, "%d", to);
    fprintf(calls, "%s %d\n", verb, pid);
    return fclose(state) | fclose(calls);
}

static int move_memory(int pid, const char *from, const char *to) {
    char old[64], new[64];
    for (int card = 0; card < 8; card++) {
        snprintf(old, sizeof old, "ledger/%s%d-%d", from, card, pid);
        snprintf(new, sizeof new, "ledger/%s%d-%d", to, card, pid);
        rename(old, new);
    }
    return 0;
}

int cuInit(unsigned flags) { return chdir(getenv("FAKE_CUDA")); }

int cuGetErrorName(int code, const char **name) {
    *name = code == NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR_UNKNOWN";
    return 0;
}

int cuCheckpointProcessGetState(int pid, int *state) {
    *state = state_of(pid);
    return 0;
}

int cuCheckpointProcessLock(int pid, unsigned *timeout_ms) {
    while (access("hang", F_OK) == 0) usleep(10000);
    return *timeout_ms ? move("lock", pid, RUNNING, LOCKED) : INVALID_VALUE;
}

int cuCheckpointProcessCheckpoint(int pid, void *_) {
    if (access("fail", F_OK) == 0) return NOT_SUPPORTED;
    return move("checkpoint", pid, LOCKED, CHECKPOINTED) ?: move_memory(pid, "", "host-");
}

int cuCheckpointProcessRestore(int pid, void *_) {
    return move("restore", pid, CHECKPOINTED, LOCKED) ?: move_memory(pid, "host-", "");
}

int cuCheckpointProcessUnlock(int pid, void *_) { return move("unlock", pid, LOCKED, RUNNING); }
