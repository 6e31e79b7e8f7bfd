// Enough of CUDA to run the kernels on a CPU, so that their logic is tested without a GPU.
//
// Blocks run one after another. A block's threads are fibers that switch only at barriers and warp
// operations, so a missing barrier shows as a wrong result, and a barrier that some thread never
// reaches as a deadlock, which `emulate` reports.
#pragma once
#include <string.h>
#include <ucontext.h>

#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

struct Index {
  unsigned x;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Stacks a power of two apart would all compete for the same few cache lines.
constexpr int MAX_THREADS = 256, STACK_BYTES = (1 << 16) + 9 * 64;

struct Barrier {
  int arrived, generation;
};

// The compiler's own setjmp, which is several times quicker than the C library's.
using Place = void* [5];
static Place launcher, fibers[MAX_THREADS];
static std::function<void()> kernel;
static bool finished[MAX_THREADS], progressed;
static int running;
static Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
static unsigned long long offers[MAX_THREADS / 32][2][32];

static __attribute__((noinline)) void jump(Place to) { __builtin_longjmp(to, 1); }

// Goes on with the next thread, or with the launcher after a round in which none got further.
static __attribute__((noinline)) void yield() {
  if (__builtin_setjmp(fibers[threadIdx.x])) return;
  do {
    if (++threadIdx.x < blockDim.x) continue;
    if (!progressed) jump(launcher);
    progressed = false;
    threadIdx.x = 0;
  } while (finished[threadIdx.x]);
  jump(fibers[threadIdx.x]);
}

// After a jump every return is mispredicted, so the calls that lead to `yield` are inlined.
#define FLAT static inline __attribute__((always_inline))

FLAT void wait_at(Barrier& barrier, const int& expected) {
  const int generation = barrier.generation;
  ++barrier.arrived;
  progressed = true;
  while (barrier.generation == generation && barrier.arrived < expected) yield();
  if (barrier.generation == generation) barrier = {0, generation + 1};
}

// Every lane offers a value, and may then read those of all.
template <class Item>
FLAT const unsigned long long* exchange(Item value) {
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  unsigned long long* slots = offers[threadIdx.x / 32][barrier.generation & 1];
  slots[threadIdx.x % 32] = 0;
  memcpy(&slots[threadIdx.x % 32], &value, sizeof value);
  wait_at(barrier, 32);
  return slots;
}

static void fiber_main() {
  if (!__builtin_setjmp(fibers[threadIdx.x])) jump(launcher);
  for (;;) {
    kernel();
    finished[threadIdx.x] = progressed = true;
    --running;
    yield();
  }
}

static __attribute__((noinline)) void resume(unsigned thread, ucontext_t* start) {
  threadIdx.x = thread;
  if (__builtin_setjmp(launcher)) return;
  if (start) setcontext(start);
  jump(fibers[thread]);
}

static void start_fibers() {
  alignas(64) static char stacks[MAX_THREADS][STACK_BYTES];
  for (int thread = 0; thread < MAX_THREADS; ++thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    resume(thread, &context);
  }
}

static bool run_grid(unsigned blocks, int threads) {
  static bool started = false;
  if (!started) start_fibers();
  started = false;
  gridDim.x = blocks;
  blockDim.x = threads;
  // Last block first: the hardware promises no order.
  for (blockIdx.x = blocks - 1; blockIdx.x < blocks; --blockIdx.x) {
    memset(finished, 0, sizeof finished);
    memset(warp_barriers, 0, sizeof warp_barriers);
    block_barrier = {};
    running = threads;
    resume(0, nullptr);
    if (running) return false;
  }
  return started = true;
}

template <class A>
static bool emulate(void (*entry)(A), unsigned blocks, int threads, void** arguments) {
  kernel = [=] { entry(*static_cast<A*>(arguments[0])); };
  return run_grid(blocks, threads);
}

template <class A, class B>
static bool emulate(void (*entry)(A, B), unsigned blocks, int threads, void** arguments) {
  kernel = [=] { entry(*static_cast<A*>(arguments[0]), *static_cast<B*>(arguments[1])); };
  return run_grid(blocks, threads);
}

}  // namespace emulator

#define EXPORT_KERNEL(name)                                                        \
  extern "C" bool emulate_##name(unsigned blocks, int threads, void** arguments) { \
    return emulator::emulate(name, blocks, threads, arguments);                    \
  }

static void __syncthreads() { emulator::wait_at(emulator::block_barrier, emulator::running); }
static void __syncwarp() { emulator::exchange(0); }
static void __threadfence() {}
static int __clz(unsigned bits) { return __builtin_clz(bits); }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }

static bool __syncthreads_or(bool vote) {
  static bool any;
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return result;
}

static unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned long long* votes = emulator::exchange(vote);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(votes[lane]) << lane;
  return lanes;
}

static unsigned __match_any_sync(unsigned, unsigned value) {
  const unsigned long long* values = emulator::exchange(value);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(values[lane] == value) << lane;
  return lanes;
}

template <class Item>
FLAT Item __shfl_sync(unsigned, Item value, int lane) {
  memcpy(&value, emulator::exchange(value) + lane % 32, sizeof value);
  return value;
}

template <class Item>
FLAT Item __shfl_xor_sync(unsigned all, Item value, int distance) {
  return __shfl_sync(all, value, (threadIdx.x % 32) ^ distance);
}

template <class Item>
FLAT Item __shfl_up_sync(unsigned all, Item value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(all, value, lane < distance ? lane : lane - distance);
}

template <class Item>
static Item min(Item a, Item b) { return a < b ? a : b; }

template <class Item>
static Item max(Item a, Item b) { return a > b ? a : b; }

template <class Item>
static Item atomicAdd(Item* at, Item value) {
  const Item old = *at;
  *at = old + value;
  return old;
}

static void atomicMax(unsigned* at, unsigned value) { *at = max(*at, value); }

static unsigned atomicInc(unsigned* at, unsigned last) {
  const unsigned old = *at;
  *at = old >= last ? 0 : old + 1;
  return old;
}
