/* Runs jobs of three tasks on foldry's pool, from a small stack, and prints how each task rounded. */
#include <fenv.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

enum { THREADS = 3, STACK_BYTES = 256 * 1024, FRAME_BYTES = 1024 * 1024 };

extern int64_t foldry_pool[]; /* the first word is the thread limit */
void foldry_pool_run(void *kernel, int64_t *words, int64_t first, int64_t end, int64_t threads);

static pthread_barrier_t together;

static void kernel(int64_t *modes, int64_t task, int64_t end) {
    volatile char frame[FRAME_BYTES];
    for (int at = FRAME_BYTES - 1; at >= 0; at -= 1024) frame[at] = 1;
    modes[task] = fegetround();
    pthread_barrier_wait(&together); /* so that each task has a thread of its own */
}

static void *run(void *unused) {
    /* The workers start during the first job, and so inherit only the first mode. */
    int wanted[] = {FE_TONEAREST, FE_UPWARD, FE_TONEAREST};
    for (int job = 0; job < 3; job++) {
        int64_t modes[THREADS];
        fesetround(wanted[job]);
        foldry_pool_run(kernel, modes, 0, THREADS, THREADS);
        for (int n = 0; n < THREADS; n++) puts(modes[n] == FE_UPWARD ? "upward" : "nearest");
    }
    return NULL;
}

int main(void) {
    pthread_attr_t small;
    pthread_t caller;
    foldry_pool[0] = THREADS;
    pthread_barrier_init(&together, NULL, THREADS);
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, STACK_BYTES);
    return pthread_create(&caller, &small, run, NULL) || pthread_join(caller, NULL);
}
