"""7. Shipping to C: an object file and a header, run on the program's own threads. Needs cc."""

import subprocess
from pathlib import Path

import foldry

# Any reduction over adjacent axes is this one, with the other axes multiplied together.
tensor = foldry.Spec(("outer", "axis", "inner"), "float32")
foldry.export_c({"reduce_mean": foldry.trace(lambda x: x.mean(1), tensor)}, "reduce.o")
print(Path("reduce.h").read_text())

PROGRAM = r"""
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "reduce.h"

enum { OUTER = 2, AXIS = 100001, INNER = 1, THREADS = 4 };

static float x[OUTER][AXIS][INNER], y[OUTER][INNER];
static void *workspace;
static int phase;

static void *work(void *tid) {
    int status = reduce_mean(&x[0][0][0], &y[0][0], OUTER, AXIS, INNER,
                             workspace, phase, (int)(intptr_t)tid, THREADS);
    if (status != 0) exit(status);
    return NULL;
}

int main(void) {
    for (int i = 0; i < OUTER; i++)
        for (int j = 0; j < AXIS; j++) x[i][j][0] = (i + 1) * (j % 3 - 1) + i + 5;
    workspace = malloc(reduce_mean_workspace_size(OUTER, AXIS, INNER));

    /* Two long rows cannot keep four threads busy, so one phase sums chunks and the next merges. */
    for (phase = 0; phase < reduce_mean_phases(OUTER, AXIS, INNER); phase++) {
        pthread_t threads[THREADS];
        for (intptr_t t = 0; t < THREADS; t++) pthread_create(&threads[t], NULL, work, (void *)t);
        for (int t = 0; t < THREADS; t++) pthread_join(threads[t], NULL);
    }
    printf("%.3f %.3f\n", y[0][0], y[1][0]);
    free(workspace);
}
"""
Path("main.c").write_text(PROGRAM)
subprocess.run(["cc", "main.c", "reduce.o", "-pthread", "-lm", "-o", "main"], check=True)
means = subprocess.check_output(["./main"], text=True)
print("the C program prints", means)
assert means == "5.000 6.000\n"

# With target="aarch64" the same call writes NEON code, to link with a cross compiler.
