// The driver's calls, with the rules that its documentation states. Numbers are those of cuda.h.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

#include "runtime.h"

namespace {

enum Result {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700
};

constexpr size_t MIB = 1 << 20, GRANULE = 2 * MIB, USUAL_SHARED_BYTES = 48 << 10;
// What the driver takes for itself, so that there is an overhead to measure.
constexpr size_t CONTEXT_BYTES = 100 * MIB, MODULE_BYTES = MIB, GRAPH_BYTES = MIB;
// Only this much of an allocation is poisoned, so that a large card costs the host no memory.
constexpr size_t POISONED_BYTES = 8 * MIB;
constexpr unsigned char POISON = 0xff;

typedef std::vector<std::function<void()>> Work;

// A card is its own context, and has one stream.
struct Card {
    size_t total, used = 0, own = 0;
    int retained = 0;
    bool capturing = false;
    Work waiting, captured;
    std::map<const unsigned char*, Guarded*> allocations;
};

struct Function {
    Card* card;
    const Kernel* kernel;
    size_t most_shared_bytes = USUAL_SHARED_BYTES;
};

std::vector<Card> cards;
thread_local Card* current;
std::mutex device;

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int capability() { return setting("DOUBLE_CAPABILITY", 90); }
size_t shared_limit() {
    return (capability() == 75 ? 64 : capability() == 80 ? 163 : capability() == 90 ? 227 : 99) << 10;
}
size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

Card& card() {
    if (!current || current->retained == 0) fault("the calling thread has no context");
    return *current;
}

Card& card_of(void* stream) {
    if (stream != &card().waiting) fault("a stream is not the current context's own");
    return card();
}

// For calls that a capture forbids.
Card& idle_card() {
    if (card().capturing) fault("a call that cannot be captured was made during a capture");
    return card();
}

Result drain() {
    std::lock_guard<std::mutex> lock(device);
    Work work = std::move(idle_card().waiting);
    card().waiting.clear();
    if (getenv("DOUBLE_FAULT") && access(getenv("DOUBLE_FAULT"), F_OK) == 0) return ILLEGAL_ADDRESS;
    for (auto& step : work) step();
    // Alignment leaves a gap before the guard page.
    for (auto [start, memory] : card().allocations) {
        for (size_t at = memory->bytes; at % 256 != 0; at++) {
            if (start[at] != POISON) fault("something wrote past the end of an allocation");
        }
    }
    return SUCCESS;
}

Result copy(void* to, const void* from, size_t bytes, void* stream) {
    idle_card();
    enqueue(stream, [=] { memcpy(to, from, bytes); });
    return SUCCESS;
}

}  // namespace

Guarded::Guarded(size_t size, size_t alignment) : bytes(size) {
    const size_t page = sysconf(_SC_PAGESIZE), inner = round_up(bytes, page);
    mapped = inner + 2 * page;
    mapping = (unsigned char*)mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + page, inner, PROT_READ | PROT_WRITE))
        fault("the host has no memory");
    start = mapping + page + inner - round_up(bytes, alignment);
}

Guarded::~Guarded() { munmap(mapping, mapped); }

void trace(const char* line) {
    if (FILE* file = getenv("DOUBLE_TRACE") ? fopen(getenv("DOUBLE_TRACE"), "a") : nullptr)
        fprintf(file, "%s\n", line), fclose(file);
}

bool take_memory(size_t bytes) {
    if (bytes > card().total - card().used - card().own) return false;
    card().own += bytes;
    return true;
}

void expect_device_range(const void* place, size_t bytes, const char* what) {
    const auto start = (const unsigned char*)place;
    auto after = card().allocations.upper_bound(start);
    if (after == card().allocations.begin() || (--after, start + bytes > after->first + after->second->bytes)) {
        fault(std::string(what) + " is not inside one of this card's allocations");
    }
}

void enqueue(void* stream, std::function<void()> work) {
    (card_of(stream).capturing ? card().captured : card().waiting).push_back(std::move(work));
}

extern "C" {

Result cuInit(unsigned) {
    std::istringstream sizes(getenv("DOUBLE_MIB") ? getenv("DOUBLE_MIB") : "4096");
    const bool first = cards.empty();
    for (std::string size; first && getline(sizes, size, ',');) cards.emplace_back().total = stoull(size) * MIB;
    return cards.empty() ? NO_DEVICE : SUCCESS;
}

Result cuGetErrorString(Result error, const char** text) {
    *text = error == OUT_OF_MEMORY     ? "out of memory"
            : error == NO_DEVICE       ? "no CUDA-capable device is detected"
            : error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
                                       : nullptr;
    return *text ? SUCCESS : INVALID_VALUE;
}

Result cuDriverGetVersion(int* version) { return *version = setting("DOUBLE_DRIVER", 13000), SUCCESS; }
Result cuDeviceGetCount(int* count) { return *count = cards.size(), SUCCESS; }
Result cuDeviceGet(int* handle, int ordinal) { return *handle = ordinal, SUCCESS; }
Result cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "test double on the host"), SUCCESS; }

Result cuDeviceGetAttribute(int* value, int attribute, int) {
    const std::map<int, int> known = {{16, 6},
                                      {18, getenv("DOUBLE_INTEGRATED") != nullptr},
                                      {75, capability() / 10},
                                      {76, capability() % 10},
                                      {97, shared_limit()}};
    return known.count(attribute) ? (*value = known.at(attribute), SUCCESS) : INVALID_VALUE;
}

Result cuDevicePrimaryCtxRetain(Card** context, int handle) {
    Card& card = cards.at(handle);
    if (card.total < CONTEXT_BYTES) return OUT_OF_MEMORY;
    if (card.retained++ == 0) card.own = CONTEXT_BYTES;
    return *context = &card, SUCCESS;
}

Result cuDevicePrimaryCtxRelease_v2(int handle) {
    if (--cards.at(handle).retained == 0 && cards[handle].used > 0) fault("memory outlived its context");
    return SUCCESS;
}

Result cuCtxSetCurrent(Card* context) { return current = context, SUCCESS; }
Result cuStreamCreate(void** stream, unsigned) { return *stream = &card().waiting, SUCCESS; }
Result cuStreamDestroy_v2(void* stream) { return card_of(stream), SUCCESS; }
Result cuStreamSynchronize(void* stream) { return card_of(stream), drain(); }

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
    return *total = card().total, *free = *total - card().used - card().own, SUCCESS;
}

Result cuMemAlloc_v2(unsigned char** start, size_t bytes) {
    if (bytes == 0) return INVALID_VALUE;
    if (round_up(bytes, GRANULE) > idle_card().total - card().used - card().own) return OUT_OF_MEMORY;
    trace("allocated");
    Guarded* memory = new Guarded(bytes, 256);
    memset(memory->start, POISON, std::min(bytes, POISONED_BYTES));
    memset(memory->start + bytes, POISON, round_up(bytes, 256) - bytes);
    card().used += round_up(bytes, GRANULE), card().allocations[memory->start] = memory;
    return *start = memory->start, SUCCESS;
}

Result cuMemFree_v2(unsigned char* start) {
    if (!idle_card().allocations.count(start)) fault("what is freed is not an allocation of this card");
    card().used -= round_up(card().allocations[start]->bytes, GRANULE);
    delete card().allocations.extract(start).mapped();
    return SUCCESS;
}

Result cuMemAllocHost_v2(void** start, size_t bytes) { return idle_card(), *start = malloc(bytes), SUCCESS; }
Result cuMemFreeHost(void* start) { return free(start), SUCCESS; }

Result cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
    return expect_device_range(to, bytes, "an upload"), copy(to, from, bytes, stream);
}

Result cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, void* stream) {
    return expect_device_range(from, bytes, "a download"), copy(to, from, bytes, stream);
}

Result cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, void* stream) {
    expect_device_range(from, bytes, "a copy's source"), expect_device_range(to, bytes, "a copy's destination");
    if (to < from + bytes && from < to + bytes) fault("a copy overlaps itself");
    return copy(to, from, bytes, stream);
}

// The double's NVRTC gives the path of a shared library as the image.
Result cuModuleLoadData(void** module, const char* image) {
    if (idle_card(), !take_memory(MODULE_BYTES)) return OUT_OF_MEMORY;
    return (*module = dlopen(image, RTLD_NOW)) ? SUCCESS : INVALID_IMAGE;
}

Result cuModuleGetFunction(Function** function, void* module, const char* name) {
    const auto kernel = (const Kernel*)dlsym(module, (std::string("kernel_") + name).c_str());
    return kernel ? (*function = new Function{&card(), kernel}, SUCCESS) : NOT_FOUND;
}

Result cuFuncSetAttribute(Function* function, int attribute, int value) {
    if (attribute != 8 || (size_t)value > shared_limit()) return INVALID_VALUE;
    return function->most_shared_bytes = value, SUCCESS;
}

Result cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                      unsigned threads_z, unsigned shared_bytes, void* stream, void** arguments, void** extra) {
    const Kernel& kernel = *function->kernel;
    const auto require = [&](bool holds, const char* rule) {
        if (!holds) fault(std::string("a launch of ") + kernel.name + " breaks a rule: " + rule);
    };
    require(function->card == &card(), "a function belongs to one context");
    require(x > 0 && y > 0 && z > 0 && x < 1u << 31 && y < 65536 && z < 65536, "the grid's limits");
    require(threads > 0 && threads <= kernel.most_threads && threads <= 1024, "the kernel's launch bounds");
    require(threads % 32 == 0 && threads_y == 1 && threads_z == 1 && !extra, "blocks are rows of whole warps");
    require(shared_bytes <= function->most_shared_bytes, "the function's limit on shared memory");
    std::vector<std::vector<char>> values;
    size_t total = 0;
    for (unsigned i = 0; i < kernel.parameters; i++) {
        values.emplace_back((char*)arguments[i], (char*)arguments[i] + kernel.sizes[i]);
        total += kernel.sizes[i];
    }
    require(total <= 4096, "parameters take at most 4 KiB");
    trace(kernel.name);
    enqueue(stream, [=]() mutable {
        std::vector<void*> pointers;
        for (auto& value : values) pointers.push_back(value.data());
        run_grid(kernel, {x, y, z}, threads, shared_bytes, pointers.data());
    });
    return SUCCESS;
}

Result cuStreamBeginCapture_v2(void* stream, int) { return idle_card(), card_of(stream).capturing = true, SUCCESS; }

Result cuStreamEndCapture(void* stream, Work** graph) {
    if (!card_of(stream).capturing) return INVALID_VALUE;
    card().capturing = false;
    (*graph = new Work)->swap(card().captured);
    return SUCCESS;
}

Result cuGraphInstantiateWithFlags(Work** instance, Work* graph, unsigned long long) {
    trace("graph made");
    return take_memory(GRAPH_BYTES) ? (*instance = new Work(*graph), SUCCESS) : OUT_OF_MEMORY;
}

Result cuGraphLaunch(Work* instance, void* stream) {
    trace("graph launched");
    for (auto& step : *instance) enqueue(stream, step);
    return SUCCESS;
}

Result cuGraphDestroy(Work* graph) { return delete graph, SUCCESS; }
Result cuGraphExecDestroy(Work* instance) { return card().own -= GRAPH_BYTES, delete instance, SUCCESS; }
}
