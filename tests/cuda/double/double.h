// A stand-in for libcuda, libnvrtc and libcublas that runs candor's kernels on the host.
//
// It is stricter than a GPU wherever it can be, and a fault ends the process with a message. It says nothing about
// speed. These variables set it up:
//   DOUBLE_MIB         each card's memory, such as 1024,2048 (default: one card of 4096)
//   DOUBLE_CAPABILITY  such as 75 (default 90), which also sets the limit on shared memory
//   DOUBLE_DRIVER      such as 12040 (default 13000)
//   DOUBLE_INTEGRATED  if set, the cards share the host's memory
//   DOUBLE_MISCOUNT    if set, dp4a gives wrong sums
//   DOUBLE_FAULT       a path: once that file exists, the device fails for good
//   DOUBLE_TRACE       a path, to which a line is added for each compilation, allocation, graph and cuBLAS matmul,
//                      and with its name for each kernel that is launched or captured
#pragma once

struct Index {
    unsigned x, y, z;
};

// What a kernel sees. Only one block runs at a time.
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* block_shared_memory;
extern int miscount;
extern float half_values[65536];
}

// What a warp does together, given what each lane brought.
typedef void (*Collective)(void** lanes);

extern "C" {
// Waits for the warp's other lanes, which must all come with the same collective.
void meet(Collective collective, void* own);
void barrier();

void shuffle_lanes(void** lanes);
void load_matrices_lanes(void** lanes);
void multiply_add_lanes(void** lanes);

// The bytes arrive only when the thread waits for them. Until then their place holds NaNs. Null stands for zeros.
void defer_copy(void* to, const void* from);
void finish_deferred_copies();
}

struct Shuffle {
    unsigned value, distance, result;
};

struct MatrixLoad {
    const void* row;
    unsigned* out;
    bool transposed;
};

struct MultiplyAdd {
    float* c;
    const unsigned* a;
    unsigned b[2];
};

// A module exports one of these for each kernel.
struct Kernel {
    const char* name;
    unsigned most_threads, parameters;
    const unsigned* sizes;
    void (*call)(void** arguments);
};
