/* A libcuda that runs nothing. It prints each launch, as its C prototype receives it. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRIMARY ((void *)0x7f00000000c0)
#define FUNCTION ((void *)0x7f00000000f0)
enum { INVALID_CONTEXT = 201, INVALID_HANDLE = 400, MAJOR = 75 };

static void *contexts[8];
static int depth;

static int succeed(void) { return 0; }
static int count(int *n) { return *n = 1, 0; }
static int device(int *handle, int ordinal) { return *handle = ordinal, 0; }
static int name(char *text, int room, int handle) { return snprintf(text, room, "stub"), 0; }
static int attribute(int *value, int which, int handle) { return *value = 9 * (which == MAJOR), 0; }
static int retain(void **context, int handle) { return *context = PRIMARY, 0; }
static int current(void **context) { return *context = contexts[depth], 0; }
static int push(void *context) { return contexts[++depth] = context, 0; }
static int pop(void **context) { return *context = contexts[depth--], 0; }

static int load(void **module, const void *image) {
  *module = FUNCTION;
  return contexts[depth] == PRIMARY ? 0 : INVALID_CONTEXT;
}

static int function(void **found, void *module, const char *symbol) { return *found = module, 0; }

static int launch(void *f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                  unsigned bz, unsigned shared, void *stream, int64_t **words, void **extra) {
  if (contexts[depth] != PRIMARY || depth != 1) return INVALID_CONTEXT;
  if (f != FUNCTION || extra) return INVALID_HANDLE;
  printf("%u %u %u %u %u %u %u %ld %ld\n", gx, gy, gz, bx, by, bz, shared, (long)stream, *words[0]);
  fflush(stdout);
  return atoi(getenv("LAUNCH_STATUS"));
}

int cuGetProcAddress_v2(const char *symbol, void **found, int version, uint64_t flags, int *why) {
  const struct { const char *symbol; void *function; } table[] = {
      {"cuInit", succeed},           {"cuGetProcAddress", cuGetProcAddress_v2},
      {"cuDeviceGetCount", count},   {"cuDeviceGet", device},
      {"cuDeviceGetName", name},     {"cuDeviceGetAttribute", attribute},
      {"cuCtxGetCurrent", current},  {"cuDevicePrimaryCtxRetain", retain},
      {"cuCtxPushCurrent", push},    {"cuCtxPopCurrent", pop},
      {"cuModuleLoadData", load},    {"cuModuleGetFunction", function},
      {"cuLaunchKernel", launch},
  };
  *found = NULL;
  for (size_t n = 0; n < sizeof table / sizeof *table; n++)
    if (!strcmp(symbol, table[n].symbol)) *found = table[n].function;
  if (why) *why = !*found;
  return 0;
}
