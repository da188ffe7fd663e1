// A block's threads, as fibers that take turns on the calling thread.
//
// A lane runs until it needs its warp, and a warp until it needs its block. So nothing is in step unless a kernel asks
// for that, and the order of lanes, warps and blocks is reversed half of the time: a missing barrier gives wrong
// results.
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

#include "runtime.h"

Index threadIdx, blockIdx, blockDim, gridDim;
unsigned char* block_shared_memory;
int miscount = getenv("DOUBLE_MISCOUNT") != nullptr;
float half_values[65536];

namespace {

constexpr size_t STACK_BYTES = 64 << 10;
void thread_main();

#if defined(__x86_64__)
// swapcontext makes a system call, which would take most of the tests' time.
extern "C" void switch_stacks(void** from, void* to);
asm(".text\n.hidden switch_stacks\n.globl switch_stacks\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

struct Fiber {
    void* top;

    void prepare(unsigned char* stack, size_t bytes) {
        void** frame = (void**)(stack + bytes) - 8;
        frame[6] = (void*)thread_main, top = frame;
    }
    void yield_to(Fiber& next) { switch_stacks(&top, next.top); }
};
#else
struct Fiber {
    ucontext_t context;

    void prepare(unsigned char* stack, size_t bytes) {
        getcontext(&context);
        context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = bytes;
        makecontext(&context, thread_main, 0);
    }
    void yield_to(Fiber& next) { swapcontext(&context, &next.context); }
};
#endif

struct Copy {
    void* to;
    const void* from;
};

Fiber scheduler, fibers[1024];
std::vector<Copy> copies[1024];
const Kernel* running;
void** running_arguments;
size_t shared_size;

// The warp whose turn it is: what its lanes have come for, what they brought, and how many have come.
Collective wanted;
void* brought[32];
unsigned arrived;
// 31 when lanes run from the last to the first.
unsigned reversed;

void at_barrier(void**) { asm(""); }
void at_exit(void**) { asm("nop"); }

void thread_main() {
    for (;;) {
        running->call(running_arguments);
        if (!copies[threadIdx.x].empty()) fault("a thread ended with copies in flight");
        meet(at_exit, nullptr);
    }
}

void expect_shared(const void* place) {
    const size_t at = (const unsigned char*)place - block_shared_memory;
    if (at % 16 != 0 || at >= shared_size) fault("an address is not of 16 aligned bytes of shared memory");
}

void run_block(bool backwards) {
    const unsigned warps = blockDim.x / 32;
    reversed = backwards ? 31 : 0;
    memset(block_shared_memory, 0xff, shared_size);
    for (uint64_t live = (1ull << warps) - 1; live != 0;) {
        for (unsigned turn = 0; turn < warps; turn++) {
            const unsigned warp = backwards ? warps - 1 - turn : turn;
            if (!(live >> warp & 1)) continue;
            threadIdx.x = 32 * warp + reversed;
            scheduler.yield_to(fibers[threadIdx.x]);
            if (wanted == at_exit) live &= ~(1ull << warp);
        }
    }
}

void on_signal(int number) {
    signal(number, SIG_DFL);
    if (running) fault(number == SIGSEGV ? "an access out of bounds" : "a misaligned access or too long a shift");
}

void set_up() {
    for (unsigned bits = 0; bits < 65536; bits++) {
        const int exponent = bits >> 10 & 31, fraction = bits & 1023;
        const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                          : std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
        half_values[bits] = bits >> 15 ? -size : size;
    }
    // Stacks end at different offsets, so that they do not all fall in the same sets of the cache.
    for (int i = 0; i < 1024; i++) fibers[i].prepare((new Guarded(STACK_BYTES, 16))->start, STACK_BYTES - i % 16 * 256);
    for (int number : {SIGSEGV, SIGILL, SIGTRAP}) signal(number, on_signal);
}

}  // namespace

void fault(const std::string& message) {
    std::string line = "CUDA double: " + message;
    if (running) {
        line += std::string(" in ") + running->name + ", block " + std::to_string(blockIdx.x) + ", thread " +
                std::to_string(threadIdx.x);
    }
    fprintf(stderr, "%s\n", line.c_str());
    _exit(70);
}

void run_grid(const Kernel& kernel, Index grid, unsigned threads, size_t shared_bytes, void** arguments) {
    static unsigned launches;
    static std::map<size_t, Guarded> shared;
    if (launches++ == 0) set_up();
    block_shared_memory = shared.try_emplace(shared_bytes, shared_bytes, 16).first->second.start;
    running = &kernel, running_arguments = arguments, shared_size = shared_bytes;
    gridDim = grid, blockDim = {threads, 1, 1};
    const uint64_t blocks = (uint64_t)grid.x * grid.y * grid.z;
    for (uint64_t turn = 0; turn < blocks; turn++) {
        const uint64_t block = launches % 2 ? turn : blocks - 1 - turn;
        blockIdx = {unsigned(block % grid.x), unsigned(block / grid.x % grid.y), unsigned(block / grid.x / grid.y)};
        run_block((block + launches / 2) % 2);
    }
    running = nullptr;
}

void meet(Collective collective, void* own) {
    const unsigned thread = threadIdx.x;
    if (arrived == 0) wanted = collective;
    if (wanted != collective) fault("a warp's lanes went different ways");
    brought[thread % 32] = own;
    if (++arrived == 32) {
        arrived = 0;
        if (collective == at_barrier || collective == at_exit) return fibers[thread].yield_to(scheduler);
        collective(brought);
    }
    threadIdx.x = (thread & ~31u) + (arrived ^ reversed);
    fibers[thread].yield_to(fibers[threadIdx.x]);
}

void barrier() { meet(at_barrier, nullptr); }

void defer_copy(void* to, const void* from) {
    expect_shared(to);
    if ((uintptr_t)from % 16 != 0) fault("a copy's source is misaligned");
    memset(to, 0xff, 16);
    copies[threadIdx.x].push_back({to, from});
}

void finish_deferred_copies() {
    for (const Copy& copy : copies[threadIdx.x]) copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
    copies[threadIdx.x].clear();
}

void shuffle_lanes(void** lanes) {
    Shuffle** all = (Shuffle**)lanes;
    for (int lane = 0; lane < 32; lane++) all[lane]->result = all[lane ^ all[lane]->distance]->value;
}

// The layouts of the next two are those of ldmatrix and of mma.m16n8k16 in NVIDIA's PTX manual.
void load_matrices_lanes(void** lanes) {
    MatrixLoad** all = (MatrixLoad**)lanes;
    uint16_t rows[32][8];
    for (int lane = 0; lane < 32; lane++) expect_shared(all[lane]->row), memcpy(rows[lane], all[lane]->row, 16);
    for (int lane = 0; lane < 32; lane++) {
        const int group = lane / 4, pair = lane % 4 * 2;
        for (int m = 0; m < 4; m++) {
            const auto matrix = rows + 8 * m;
            all[lane]->out[m] = all[0]->transposed ? matrix[pair][group] | (unsigned)matrix[pair + 1][group] << 16
                                                   : matrix[group][pair] | (unsigned)matrix[group][pair + 1] << 16;
        }
    }
}

void multiply_add_lanes(void** lanes) {
    typedef float Line __attribute__((vector_size(32)));
    MultiplyAdd** all = (MultiplyAdd**)lanes;
    alignas(Line) float a[16][16], b[16][8], c[16][8];
    for (int lane = 0; lane < 32; lane++) {
        const MultiplyAdd own = *all[lane];
        const int group = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 8; i++) {
            a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = half_values[own.a[i / 2] >> i % 2 * 16 & 0xffff];
        }
        for (int i = 0; i < 4; i++)
            b[pair + i % 2 + i / 2 * 8][group] = half_values[own.b[i / 2] >> i % 2 * 16 & 0xffff];
    }
    for (int row = 0; row < 16; row++) {
        Line sum = {};
        for (int k = 0; k < 16; k++) sum += a[row][k] * *(Line*)b[k];
        *(Line*)c[row] = sum;
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) all[lane]->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}
