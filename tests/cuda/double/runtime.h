// What the double's three libraries share.
#pragma once
#include <cstddef>
#include <functional>
#include <string>

#include "double.h"

[[noreturn]] void fault(const std::string& message);
void trace(const char* line);

// Runs every block of a launch, each thread as a fiber.
void run_grid(const Kernel& kernel, Index grid, unsigned threads, size_t shared_bytes, void** arguments);

// Memory between two pages that cannot be touched. It starts at a multiple of `alignment`, as near the end as that
// allows.
struct Guarded {
    Guarded(size_t bytes, size_t alignment);
    ~Guarded();
    Guarded(const Guarded&) = delete;

    unsigned char *mapping, *start;
    size_t bytes, mapped;
};

// The next three are about the calling thread's card.
bool take_memory(size_t bytes);
void expect_device_range(const void* start, size_t bytes, const char* what);
// Work runs only when something waits for it, so a missing wait shows.
void enqueue(void* stream, std::function<void()> work);
