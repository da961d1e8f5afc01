// Runs CUDA C++ kernels on the host, a warp at a time, with one fibre for each lane.
//
// It catches arguments of the wrong type, lanes that miss a warp-wide call, and, by running lanes in either
// order, a missing __syncwarp. Sanitizers add bounds and alignment. It has no __syncthreads, which the kernels do
// not use, and it does not see races between warps.
#include <math.h>
#include <ucontext.h>

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) alignas(bytes)

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int LANES = 32, STACK = 1 << 17;
enum Outcome { FINISHED, DIVERGED, BAD_SHAPE };

struct Lane {
  void* resume[5];
  bool done;
  int waiting_in;  // The line of the warp-wide call.
  unsigned calls;
};

static Lane lanes[LANES];
static int current;
static void* scheduler[5];
static void (*body)(void**);
static void** arguments;
// Two sets of slots, because a lane may reach its next exchange before the others have read this one.
static uint64_t slots[2][LANES];

[[gnu::noinline]] static void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] static void hand_over(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

static void lane_main() {
  for (;;) {
    hand_over(lanes[current].resume, scheduler);
    body(arguments);
    lanes[current].done = true;
  }
}

// ucontext makes the stacks. Switching does without it, since that costs a system call each time.
[[gnu::noinline]] static void start_lane() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(STACK), context.uc_stack.ss_size = STACK;
  makecontext(&context, lane_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static bool started;

static bool run_warp(unsigned first_thread, bool backwards) {
  for (Lane& lane : lanes) lane.done = false, lane.calls = 0;
  for (;;) {
    for (int turn = 0; turn < LANES; turn++) {
      current = backwards ? LANES - 1 - turn : turn;
      threadIdx.x = first_thread + current;
      hand_over(scheduler, lanes[current].resume);
    }
    for (const Lane& lane : lanes)
      if (lane.done != lanes[0].done || (!lane.done && lane.waiting_in != lanes[0].waiting_in)) return false;
    if (lanes[0].done) return true;
  }
}

static Outcome launch(void (*kernel)(void**), void** values, long blocks, long threads, long mixing) {
  if (blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > 1024 || threads % LANES) return BAD_SHAPE;
  for (current = 0; !started && current < LANES; current++) start_lane();
  started = true, body = kernel, arguments = values, gridDim.x = blocks, blockDim.x = threads;
  // A GPU starts blocks in no fixed order.
  const bool backwards = mixing % 2;
  for (long turn = 0; turn < blocks; turn++) {
    blockIdx.x = ((backwards ? blocks - 1 - turn : turn) + mixing / 2) % blocks;
    for (long first = 0; first < threads; first += LANES)
      if (!run_warp(first, backwards)) return started = false, DIVERGED;
  }
  return FINISHED;
}

// Every lane gives a value and waits for the others.
template <class T> static const uint64_t* exchange(unsigned mask, T value, int line) {
  if (mask != 0xffffffffu) abort();
  Lane& lane = lanes[current];
  uint64_t* mine = slots[lane.calls++ % 2];
  mine[current] = 0, memcpy(mine + current, &value, sizeof value);
  lane.waiting_in = line;
  hand_over(lane.resume, scheduler);
  return mine;
}

template <class T> static std::string type_code() {
  using Value = std::remove_cv_t<std::remove_pointer_t<T>>;
  const char kind = std::is_floating_point_v<Value> ? 'f' : std::is_signed_v<Value> ? 'i' : 'u';
  return kind + std::to_string(sizeof(Value)) + (std::is_pointer_v<T> ? "* " : " ");
}

template <class... Parameters> static std::string signature(void (*)(Parameters...)) {
  return (type_code<Parameters>() + ...);
}

template <class... Parameters> static void call(void (*kernel)(Parameters...), void** values) {
  [&]<size_t... i>(std::index_sequence<i...>) { kernel(*(Parameters*)values[i]...); }(
      std::index_sequence_for<Parameters...>{});
}

}  // namespace emulator

#define EXPORT(kernel)                                                                                  \
  extern "C" const char* signature_##kernel() {                                                         \
    static const std::string text = emulator::signature(kernel);                                        \
    return text.c_str();                                                                                \
  }                                                                                                     \
  extern "C" int launch_##kernel(void** values, long blocks, long threads, long mixing) {               \
    return emulator::launch([](void** v) { emulator::call(kernel, v); }, values, blocks, threads, mixing); \
  }

static void __syncwarp(int line = __builtin_LINE()) { emulator::exchange(~0u, 0, line); }

template <class T> static T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  memcpy(&value, emulator::exchange(mask, value, line) + (lane & 31), sizeof value);
  return value;
}

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int flip, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, emulator::current ^ flip, line);
}

static unsigned __ballot_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::exchange(mask, vote != 0, line);
  unsigned bits = 0;
  for (int lane = 0; lane < emulator::LANES; lane++) bits |= (unsigned)votes[lane] << lane;
  return bits;
}

static int __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line) != 0;
}

template <class T> static T atomicAdd(T* address, T value) { return std::exchange(*address, *address + value); }

template <class T> static T min(T a, T b) { return a < b ? a : b; }
static int __popc(unsigned bits) { return std::popcount(bits); }
static int __ffs(int bits) { return __builtin_ffs(bits); }
static double __dadd_rn(double a, double b) { return a + b; }
static double __dmul_rn(double a, double b) { return a * b; }
static double __longlong_as_double(long long bits) { return std::bit_cast<double>(bits); }
static float __int_as_float(int bits) { return std::bit_cast<float>(bits); }
static int __float_as_int(float x) { return std::bit_cast<int>(x); }
static int __double2hiint(double x) { return (int)(std::bit_cast<uint64_t>(x) >> 32); }
static int __double2loint(double x) { return (int)std::bit_cast<uint64_t>(x); }
static double __hiloint2double(int high, int low) {
  return std::bit_cast<double>((uint64_t)(unsigned)high << 32 | (unsigned)low);
}

// The hardware's approximations flush subnormals and are off by up to two units in the last place. These always err.
static float fast_exp2(float x) {
  const float value = exp2f(x) * (1 + 0x1p-23f);
  return value < 0x1p-126f ? 0 : value;
}
static float fast_sqrt(float x) { return sqrtf(x) * (1 - 0x1p-23f); }
static double to_double(float x) { return x; }
static float to_float(double x) { return (float)x; }

// The matrix instructions. Each lane gives its words of A and B, and adds to its own elements of C.
namespace emulator {

static double element(int word, int index, float*) {
  const int bits = word >> 16 * index, exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const double size = exponent == 31 ? NAN : ldexp(mantissa + 1024 * !!exponent, exponent + !exponent - 25);
  return bits & 0x8000 ? -size : size;
}
static double element(int word, int index, int*) { return (signed char)(word >> 8 * index); }

// Bytes add up exactly. Halves get the worst rounding that any card is known for: the products and the old sum are
// cut off at 24 bits of the largest among them, and so is the result.
static void accumulate(int& sum, const double* terms, int count) {
  for (int k = 0; k < count; k++) sum += (int)terms[k];
}
static void accumulate(float& sum, const double* terms, int count) {
  double largest = fabs(sum);
  for (int k = 0; k < count; k++) largest = fmax(largest, fabs(terms[k]));
  if (largest == 0) return;
  double unit = ldexp(1, ilogb(largest) - 23), total = trunc(sum / unit) * unit;
  for (int k = 0; k < count; k++) total += trunc(terms[k] / unit) * unit;
  unit = total ? ldexp(1, ilogb(total) - 23) : 1;
  sum = (float)(trunc(total / unit) * unit);
}

// A has 8 HALVES rows, and both have 4 DEPTH words. Lane 4 r + t holds word t of row r, and of every eighth row and
// fourth word after it. It gets the columns 2 t and 2 t + 1 of those rows.
template <int HALVES, int DEPTH, class T> static void multiply(T* c, const int* a, const int (&b)[DEPTH], int line) {
  constexpr int EACH = std::is_same_v<T, float> ? 2 : 4;
  static double operands[2][LANES][HALVES + 1][DEPTH * EACH];
  auto& given = operands[lanes[current].calls % 2];
  for (int half = 0; half <= HALVES; half++)
    for (int k = 0; k < DEPTH * EACH; k++)
      given[current][half][k] = element(half < HALVES ? a[half + HALVES * (k / EACH)] : b[k / EACH], k % EACH, c);
  exchange(~0u, 0, line);
  for (int sum = 0; sum < 2 * HALVES; sum++) {
    const int row = current / 4, column = current % 4 * 2 + sum % 2;
    double terms[4 * DEPTH * EACH], *term = terms;
    for (int t = 0; t < 4; t++)
      for (int k = 0; k < DEPTH * EACH; k++)
        *term++ = given[4 * row + t][sum / 2][k] * given[4 * column + t][HALVES][k];
    accumulate(c[sum], terms, 4 * DEPTH * EACH);
  }
}

}  // namespace emulator

// It stands for sm_75 unless WIDE_PRODUCTS is defined.
#define LINE int line = __builtin_LINE()
static void mma_m16n8k8(float* c, const int* a, int b, LINE) { emulator::multiply<2>(c, a, {b}, line); }
static void mma_m8n8k16(int* c, const int* a, int b, LINE) { emulator::multiply<1>(c, a, {b}, line); }
static void mma_m16n8k16(float* c, const int* a, int b0, int b1, LINE) { emulator::multiply<2>(c, a, {b0, b1}, line); }
static void mma_m16n8k32(int* c, const int* a, int b0, int b1, LINE) { emulator::multiply<2>(c, a, {b0, b1}, line); }
#undef LINE
