// Stands in for libcuda and libnvrtc. It runs the project's own kernels, one CPU thread for each
// GPU thread, and refuses what the driver's manual forbids. It says nothing of a GPU's memory
// model or speed.
//
// Device memory faults on the host's access, unless a kernel is running: the driver's copies use a second mapping.
//
// There are three devices. Only 0 and 1 are joined by a link with atomics.
#include "threads.hpp"

#include "../../../src/bin/nearwire/perftest/gpu/kernels.cu"
#include "../kernels.cu"

#include <atomic>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <functional>
#include <map>
#include <mutex>
#include <deque>
#include <string>
#include <sys/mman.h>
#include <thread>
#include <vector>

namespace {

using namespace nearwire::hardware;

enum Result {
    success = 0,
    invalid_value = 1,
    out_of_memory = 2,
    invalid_device = 101,
    invalid_context = 201,
    invalid_handle = 400,
    not_found = 500,
    not_ready = 600,
    already_registered = 712,
    too_large = 720,
};

constexpr int devices = 3, processors = 4, most_threads = 1024;

enum class Kind { allocated, imported, registered };

struct Range {
    Kind kind;
    size_t len;
    int file;
    char *backdoor;
};

struct Handle {
    pid_t process;
    int file;
    size_t len;
    char padding[48];
};

// How many of its kernels are running.
using Stream = std::atomic<int>;

std::mutex lock;
std::deque<Stream> streams;
std::map<char *, Range> ranges;
std::atomic<int> holds, running;
thread_local int depth;

// Whether a context is current, without which the driver refuses a call.
template <typename Call> int in_context(Call call) {
    const std::lock_guard<std::mutex> guard(lock);
    return depth == 0 ? invalid_context : call();
}

template <typename T, typename Value> int answer(T *out, Value value) {
    *out = T(value);
    return success;
}

bool overlaps(const char *start, size_t len) {
    const auto after = ranges.lower_bound(const_cast<char *>(start) + len);
    return after != ranges.begin() && std::prev(after)->first + std::prev(after)->second.len > start;
}

int protection() { return running == 0 ? PROT_NONE : PROT_READ | PROT_WRITE; }

int map(char **out, Kind kind, size_t len, int file) {
    void *start = mmap(nullptr, len, protection(), MAP_SHARED, file, 0);
    void *backdoor = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (start == MAP_FAILED || backdoor == MAP_FAILED) {
        return kind == Kind::allocated ? out_of_memory : invalid_handle;
    }
    ranges[*out = static_cast<char *>(start)] = {kind, len, file, static_cast<char *>(backdoor)};
    return success;
}

// With the lock held.
void count_kernels(int change) {
    const int before = running;
    for (const auto &[start, range] : ranges) {
        if (range.kind != Kind::registered) {
            mprotect(start, range.len, before + change == 0 ? PROT_NONE : PROT_READ | PROT_WRITE);
        }
    }
    running += change;
}

// Where the driver finds the byte at `address`. That differs only for device memory.
char *reach(const void *address) {
    char *byte = const_cast<char *>(static_cast<const char *>(address));
    if (!overlaps(byte, 1)) {
        return byte;
    }
    const auto &[start, range] = *std::prev(ranges.upper_bound(byte));
    return range.backdoor + (byte - start);
}

[[noreturn]] void die(const char *why) {
    std::fprintf(stderr, "the CUDA stand-in: %s\n", why);
    std::abort();
}

int forget(char *start, Kind kind) {
    const std::lock_guard<std::mutex> guard(lock);
    const auto found = ranges.find(start);
    if (depth == 0 || running != 0 || found == ranges.end() || found->second.kind != kind) {
        die("memory is freed with no context, under a kernel, twice or by the wrong call");
    }
    if (kind != Kind::registered) {
        munmap(start, found->second.len);
        munmap(found->second.backdoor, found->second.len);
        close(found->second.file);
    }
    ranges.erase(found);
    return success;
}

int copy(void *to, const void *from, size_t len) {
    return in_context([&] { return std::memcpy(reach(to), reach(from), len), success; });
}

// Copies a launch's arguments, and gives what each thread then runs.
using Function = std::function<std::function<void()>(void **)>;

template <typename Second> Function function(void (*kernel)(nearwire::List, Second)) {
    return [=](void **arguments) {
        nearwire::List list;
        Second second;
        std::memcpy(&list, arguments[0], sizeof list);
        std::memcpy(&second, arguments[1], sizeof second);
        return [=] { kernel(list, second); };
    };
}

#define LEVELS(name)                                                                               \
    {#name "_thread", function(name##_thread)}, {#name "_warp", function(name##_warp)},            \
        {#name "_block", function(name##_block)}, {#name "_grid", function(name##_grid)}

const std::map<std::string, Function> functions = {LEVELS(perftest), LEVELS(exchange)};

void run(const std::function<void()> &kernel, u32 threads, u32 blocks, Stream *stream) {
    const size_t warps = (threads + 31) / 32;
    std::vector<Meeting> meetings(blocks * (warps + 1));
    std::vector<std::thread> all;
    for (u32 block = 0; block < blocks; block++) {
        Meeting *in_block = &meetings[block * (warps + 1)];
        in_block->open(threads);
        for (u32 thread = 0; thread < threads; thread++) {
            Meeting *in_warp = in_block + 1 + thread / 32;
            if (thread % 32 == 0) {
                in_warp->open(std::min(32u, threads - thread));
            }
            all.emplace_back([=, &kernel] {
                self = {thread, threads, block, blocks, in_warp, in_block, 0, 0};
                kernel();
            });
        }
    }
    for (std::thread &thread : all) {
        thread.join();
    }
    const std::lock_guard<std::mutex> guard(lock);
    count_kernels(-1);
    --*stream;
}

int resident(int threads) { return std::min(16, 2 * most_threads / threads); }

} // namespace

extern "C" {

int cuInit(unsigned flags) { return flags == 0 ? success : invalid_value; }
int cuGetErrorString(int, const char **text) { return answer(text, "refused by the stand-in"); }
// Any list shows only the first device.
int cuDeviceGetCount(int *count) { return answer(count, getenv("CUDA_VISIBLE_DEVICES") ? 1 : devices); }
int cuDeviceGet(int *device, int at) { return at < devices ? answer(device, at) : invalid_device; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return std::memset(uuid, device, 16), success; }

int cuDeviceGetAttribute(int *value, int attribute, int) {
    const std::map<int, int> known = {{16, processors}, {75, 9}, {76, 0}};
    return known.count(attribute) ? answer(value, known.at(attribute)) : invalid_value;
}

int cuDeviceGetP2PAttribute(int *value, int attribute, int from, int to) {
    return from == to ? invalid_device : answer(value, attribute == 3 && from + to == 1);
}

int cuDevicePrimaryCtxRetain(void **context, int) { return holds++, answer(context, &holds); }

int cuDevicePrimaryCtxRelease_v2(int) {
    if (--holds == 0 && !ranges.empty()) {
        die("memory has outlived its context");
    }
    return success;
}

int cuCtxPushCurrent_v2(void *) { return holds == 0 ? invalid_context : (depth++, success); }
int cuCtxPopCurrent_v2(void **) { return depth-- == 0 ? invalid_context : success; }
int cuCtxEnablePeerAccess(void *, unsigned) { return depth == 0 ? invalid_context : success; }

int cuCtxSynchronize() {
    while (running != 0) {
        usleep(100);
    }
    return success;
}

int cuStreamCreate(void **stream, unsigned) {
    return in_context([&] { return answer(stream, &streams.emplace_back(0)); });
}
int cuStreamDestroy_v2(void *) { return success; }
int cuStreamQuery(const Stream *stream) { return *stream == 0 ? success : (usleep(20), not_ready); }
int cuStreamSynchronize(const void *stream) { return stream ? cuCtxSynchronize() : success; }

int cuMemAlloc_v2(char **start, size_t len) {
    return in_context([&]() -> int {
        if (len == 0 || len > size_t(1) << 30) {
            return len == 0 ? invalid_value : out_of_memory;
        }
        const int file = memfd_create("stand-in", MFD_CLOEXEC);
        if (ftruncate(file, off_t(len)) != 0 || map(start, Kind::allocated, len, file) != success) {
            return out_of_memory;
        }
        return std::memset(reach(*start), 0xdd, len), success;
    });
}

int cuMemFree_v2(char *start) { return forget(start, Kind::allocated); }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t len) { return copy(to, from, len); }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t len) { return copy(to, from, len); }
int cuMemcpyDtoD_v2(void *to, const void *from, size_t len) { return copy(to, from, len); }
int cuMemcpyAsync(void *to, const void *from, size_t len, const void *stream) {
    if (!stream) {
        die("a copy on the default stream would wait for the program's kernels");
    }
    return copy(to, from, len);
}

int cuPointerGetAttributes(unsigned count, const int *attributes, void **answers, const char *address) {
    const std::lock_guard<std::mutex> guard(lock);
    const bool is_known = overlaps(address, 1), is_device = reach(address) != address;
    for (unsigned at = 0; at < count; at++) {
        if (attributes[at] == 1) {
            answer(static_cast<void **>(answers[at]), is_known ? &holds : nullptr);
        } else {
            answer(static_cast<int *>(answers[at]), attributes[at] == 2 ? is_known + is_device : 0);
        }
    }
    return success;
}

int cuMemsetD8_v2(void *to, unsigned char byte, size_t len) {
    return in_context([&] { return std::memset(reach(to), byte, len), success; });
}

int cuMemHostRegister_v2(char *start, size_t len, unsigned) {
    return in_context([&] {
        if (overlaps(start, len)) {
            return already_registered;
        }
        return ranges[start] = {Kind::registered, len, -1, start}, success;
    });
}

int cuMemHostGetDevicePointer_v2(char **address, char *start, unsigned) {
    return in_context([&] { return overlaps(start, 1) ? answer(address, start) : invalid_value; });
}

int cuMemHostUnregister(char *start) { return forget(start, Kind::registered); }

int cuIpcGetMemHandle(Handle *handle, char *start) {
    return in_context([&]() -> int {
        const auto found = ranges.find(start);
        if (found == ranges.end() || found->second.kind != Kind::allocated) {
            return invalid_value;
        }
        return answer(handle, Handle{getpid(), found->second.file, found->second.len, {}});
    });
}

int cuIpcOpenMemHandle_v2(char **start, Handle handle, unsigned flags) {
    return in_context([&]() -> int {
        if (handle.process == getpid() || flags != 1) {
            return invalid_context;
        }
        char path[64];
        std::snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.file);
        return map(start, Kind::imported, handle.len, open(path, O_RDWR | O_CLOEXEC));
    });
}

int cuIpcCloseMemHandle(char *start) { return forget(start, Kind::imported); }

int cuModuleLoadData(const void **module, const void *) {
    return in_context([&] { return answer(module, &functions); });
}
int cuModuleUnload(void *) { return success; }

int cuModuleGetFunction(const Function **found, void *, const char *name) {
    return functions.count(name) ? answer(found, &functions.at(name)) : not_found;
}

int cuFuncGetAttribute(int *value, int attribute, void *) {
    return attribute == 0 ? answer(value, most_threads) : invalid_value;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, void *, int threads, size_t) {
    return in_context([&] { return answer(blocks, resident(threads)); });
}

int cuLaunchCooperativeKernel(const Function *kernel, u32 blocks, u32, u32, u32 threads, u32, u32,
                              u32, Stream *stream, void **arguments) {
    return in_context([&] {
        if (threads > most_threads || int(blocks) > processors * resident(int(threads))) {
            return too_large;
        }
        count_kernels(1);
        ++*stream;
        std::thread(run, (*kernel)(arguments), threads, blocks, stream).detach();
        return success;
    });
}

int nvmlInit_v2() { return success; }
int nvmlShutdown() { return success; }

int nvmlDeviceGetHandleByUUID(const char *name, long *device) {
    const auto bytes = [&](int count) {
        std::string text;
        while (count--) text.append(name + 4, 2);
        return text;
    };
    const std::string uuid = "GPU-" + bytes(4) + "-" + bytes(2) + "-" + bytes(2) + "-" + bytes(2) + "-" + bytes(6);
    return uuid == name ? answer(device, name[5] - '0') : invalid_value;
}

int nvmlDeviceGetP2PStatus(long from, long to, int capability, int *status) {
    return answer(status, capability == 3 && from + to == 1 ? 0 : 5);
}

// The kernels are compiled in, so each of NVRTC's outputs is an empty string.
int nvrtcCreateProgram(void **program) { return answer(program, &holds); }
int nvrtcCompileProgram() { return success; }
int nvrtcDestroyProgram() { return success; }
int nvrtcGetProgramLogSize(void *, size_t *len) { return answer(len, 1); }
int nvrtcGetCUBINSize(void *, size_t *len) { return answer(len, 1); }
int nvrtcGetPTXSize(void *, size_t *len) { return answer(len, 1); }
int nvrtcGetProgramLog(void *, char *text) { return answer(text, 0); }
int nvrtcGetCUBIN(void *, char *text) { return answer(text, 0); }
int nvrtcGetPTX(void *, char *text) { return answer(text, 0); }
}
