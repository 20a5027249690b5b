/* A stand-in for an inference engine: it runs exported reductions on threads of its own.
 *
 * Each request on stdin is six int64s (kernel, outer, axis, inner, threads, input bytes) and the
 * input. Each answer on stdout is an int64 status and, if that is 0, the shape and the output.
 * kernels.inc lists the kernels as KERNEL(name, output type).
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "reduce.h"

enum { MOST_THREADS = 16, STACK_BYTES = 128 * 1024, GUARD_BYTES = 64, GUARD = 0xA5 };

typedef struct {
    int64_t kernel, outer, axis, inner, threads, input_bytes;
} Request;

typedef struct {
    Request request;
    void *input, *output, *workspace;
    int phase, tid, status;
} Share;

#define SIZES(request) (request).outer, (request).axis, (request).inner

#define KERNEL(name, type)                                                                    \
    static void *run_##name(void *argument) {                                                 \
        Share *s = argument;                                                                  \
        s->status = name(s->input, s->output, SIZES(s->request), s->workspace, s->phase,      \
                         s->tid, (int)s->request.threads);                                    \
        return NULL;                                                                          \
    }
#include "kernels.inc"
#undef KERNEL

static const struct Kernel {
    void *(*run)(void *);
    int (*phases)(int64_t, int64_t, int64_t);
    int64_t (*workspace_size)(int64_t, int64_t, int64_t);
    int (*output_shape)(int64_t, int64_t, int64_t, int, int64_t *);
    size_t item_bytes;
} kernels[] = {
#define KERNEL(name, type) \
    {run_##name, name##_phases, name##_workspace_size, name##_output_shape, sizeof(type)},
#include "kernels.inc"
};

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "%s\n", what);
        exit(1);
    }
}

static void *guarded(size_t bytes) { return memset(malloc(bytes + GUARD_BYTES), GUARD, bytes + GUARD_BYTES); }

static void release(unsigned char *block, size_t bytes) {
    for (size_t at = bytes; at < bytes + GUARD_BYTES; at++)
        require(block[at] == GUARD, "a kernel wrote past the end of a buffer");
    free(block);
}

static int run_phase(const struct Kernel *kernel, Share share) {
    pthread_t threads[MOST_THREADS];
    Share shares[MOST_THREADS];
    pthread_attr_t small;
    pthread_attr_init(&small);
    require(!pthread_attr_setstacksize(&small, STACK_BYTES), "cannot set the stack size");
    for (int tid = 0; tid < share.request.threads; tid++) {
        shares[tid] = share;
        shares[tid].tid = tid;
        require(!pthread_create(&threads[tid], &small, kernel->run, &shares[tid]), "no thread");
    }
    int status = 0;
    for (int tid = 0; tid < share.request.threads; tid++) {
        pthread_join(threads[tid], NULL);
        status |= shares[tid].status;
    }
    return status;
}

static void serve(Request request, void *input) {
    const struct Kernel *kernel = &kernels[request.kernel];
    Share share = {.request = request, .input = input};
    int64_t shape[2], status = 0;
    if (kernel->output_shape(SIZES(request), 0, shape) != 2) {
        status = run_phase(kernel, share);
        require(status != 0, "the kernel took sizes that have no output shape");
        fwrite(&status, sizeof status, 1, stdout);
        return;
    }
    size_t output_bytes = shape[0] * shape[1] * kernel->item_bytes;
    size_t workspace_bytes = kernel->workspace_size(SIZES(request));
    share.output = guarded(output_bytes);
    share.workspace = guarded(workspace_bytes);
    for (; share.phase < kernel->phases(SIZES(request)); share.phase++)
        require(!run_phase(kernel, share), "a phase failed");
    require(run_phase(kernel, share) == 1, "a phase past the last was accepted");
    fwrite(&status, sizeof status, 1, stdout);
    fwrite(shape, sizeof shape, 1, stdout);
    fwrite(share.output, 1, output_bytes, stdout);
    release(share.output, output_bytes);
    release(share.workspace, workspace_bytes);
}

int main(void) {
    for (Request request; fread(&request, sizeof request, 1, stdin);) {
        void *input = malloc(request.input_bytes);
        require(fread(input, 1, request.input_bytes, stdin) == (size_t)request.input_bytes, "short");
        serve(request, input);
        free(input);
    }
    return 0;
}
