// Just enough of CUDA to run foldry's kernels on one CPU thread, with each GPU thread a coroutine.
// It is stricter than a GPU: memory starts poisoned, and every access and barrier is checked.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __launch_bounds__(...)
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
struct uint2 { uint x, y; };
struct uint4 { uint x, y, z, w; };
static uint2 make_uint2(uint x, uint y) { return {x, y}; }
static uint4 make_uint4(uint x, uint y, uint z, uint w) { return {x, y, z, w}; }
static struct { uint x; } threadIdx, blockIdx;

enum Fault { NONE, MISALIGNED, OUT_OF_BOUNDS, DIVERGED };
enum Wait { RUNNING, FOR_WARP, FOR_BLOCK, FINISHED };
struct Range { uint64_t low, high; };
struct Thread { jmp_buf resume, restart; Wait wait; uint64_t offered[2]; int shuffles; char stack[1 << 17]; };

static Thread threads[1024];
static jmp_buf scheduler;
static Fault fault;
static const Range *ranges;  // ends with an empty one
static long blocks_run;
static void (*kernel)(const int64_t *);
static const int64_t *arguments;

static void wait_for(Wait what) {
  threads[threadIdx.x].wait = what;
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

static void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread].resume, 1);
}

// Contexts only give each thread its stack: switching with them takes a system call.
static bool make_stacks() {
  for (threadIdx.x = 0; threadIdx.x < 1024; threadIdx.x++) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {threads[threadIdx.x].stack, 0, sizeof(Thread::stack)};
    makecontext(&context, [] {
      if (!_setjmp(threads[threadIdx.x].restart)) _longjmp(scheduler, 1);
      kernel(arguments);
      wait_for(FINISHED);
    }, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  return true;
}

static bool allowed(const void *pointer, uint64_t size) {
  uint64_t at = (uint64_t)pointer;
  const Range *range = ranges;
  while (range->high && !(range->low <= at && at + size <= range->high)) range++;
  if (at % size) fault = MISALIGNED;
  else if (!range->high) fault = OUT_OF_BOUNDS;
  return fault == NONE;
}

template <class To, class From> static To bits(From from) {
  To to = {};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
template <class T> static T __ldg(const T *at) { return allowed(at, sizeof(T)) ? *at : T{}; }
template <class T> static T load_line(const T *at) { return __ldg(at); }
template <class T> static void __stwb(T *at, T value) { if (allowed(at, sizeof(T))) *at = value; }
template <class T> static T min(T a, T b) { return b < a ? b : a; }
template <class T> static T max(T a, T b) { return a < b ? b : a; }
template <class T> static T __shfl_sync(uint, T value, int lane) {
  Thread &self = threads[threadIdx.x];
  int slot = self.shuffles++ % 2;  // two, since a thread may reach its next shuffle before others read
  self.offered[slot] = bits<uint64_t>(value);
  wait_for(FOR_WARP);
  return bits<T>(threads[threadIdx.x / 32 * 32 + lane % 32].offered[slot]);
}
template <class T> static T __shfl_xor_sync(uint mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
static void __syncwarp() { wait_for(FOR_WARP); }
static void __syncthreads() { wait_for(FOR_BLOCK); }
static float __fmul_rn(float a, float b) { return a * b; }
static double __dmul_rn(double a, double b) { return a * b; }
static float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
static float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
static float from_half(ushort x) { return bits<_Float16>(x); }
static ushort to_half(float x) { return bits<ushort>((_Float16)x); }
#define __float_as_uint bits<uint>
#define __uint_as_float bits<float>
#define __double_as_longlong bits<int64_t>
#define __longlong_as_double bits<double>
#define POISON(array) memset(array, 0x7f, sizeof array)
#define POISON_ONCE_A_BLOCK(array) \
  { static long seen = -1; if (seen != blocks_run) POISON(array); seen = blocks_run; }

// Releases the threads from `first` on if all of them wait for `what`. It is a fault if only some do.
static bool release(int first, int count, Wait what) {
  int waiting = 0;
  for (int n = first; n < first + count; n++) waiting += threads[n].wait == what;
  if (waiting && waiting != count) fault = DIVERGED;
  for (int n = first; n < first + count && waiting; n++) threads[n].wait = RUNNING;
  return waiting && fault == NONE;
}

// Each warp runs as far as it can before the next starts, so a missing barrier shows in one order.
static void run_block(int count, bool backwards) {
  for (int n = 0; n < count; n++) {
    memcpy(threads[n].resume, threads[n].restart, sizeof(jmp_buf));
    threads[n].wait = RUNNING, threads[n].shuffles = 0;
  }
  do {
    for (int warp = 0; warp < count; warp += 32) {
      int first = backwards ? count - 32 - warp : warp;
      do {
        for (int lane = 0; lane < 32; lane++) resume(first + (backwards ? 31 - lane : lane));
      } while (release(first, 32, FOR_WARP));
    }
  } while (fault == NONE && release(0, count, FOR_BLOCK));
  blocks_run++;
}

extern "C" int launch(void (*entry)(const int64_t *), const int64_t *words, long blocks, int count,
                      bool backwards, const Range *memory) {
  static bool once = make_stacks();
  kernel = entry, arguments = words, ranges = memory, fault = NONE;
  for (long block = 0; block < blocks && fault == NONE; block++) {
    blockIdx.x = backwards ? blocks - 1 - block : block;
    run_block(count, backwards);
  }
  return fault;
}
