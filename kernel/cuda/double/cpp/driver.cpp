// The driver's devices, memory, streams and events.
//
// Uploads are slow and new memory holds rubbish, so that a stream that does not wait for another gives wrong numbers.

#include <future>
#include <map>
#include <sstream>
#include <vector>

#include "double.h"

using Clock = std::chrono::steady_clock;
enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_READY = 600 };

struct Event {
    bool is_timed;
    std::shared_future<Clock::time_point> reached;

    bool is_reached() const { return reached.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
};

static thread_local void* context;
static std::mutex memory_mutex;
static auto& allocations = *new std::map<const char*, size_t>;

void require_context() { require(context, "this thread has no context"); }

void require_device_memory(const void* start, size_t bytes) {
    if (bytes == 0) return;
    std::lock_guard lock(memory_mutex);
    auto found = allocations.upper_bound((const char*)start);
    bool is_inside = found != allocations.begin() && (--found, (const char*)start + bytes <= found->first + found->second);
    require(is_inside, "memory is used that is not allocated on the device");
}

// The host has 8 GPUs. As in CUDA, the list ends at its first entry that is no GPU.
static std::vector<int> visible() {
    const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
    std::istringstream list(chosen ? chosen : "0,1,2,3,4,5,6,7");
    std::vector<int> gpus;
    for (int gpu; list >> gpu && gpu >= 0 && gpu < 8; list.ignore()) gpus.push_back(gpu);
    return gpus;
}

static std::shared_future<Clock::time_point> mark(Stream* stream) {
    auto reached = std::make_shared<std::promise<Clock::time_point>>();
    std::shared_future future = reached->get_future();
    stream->push([reached] { reached->set_value(Clock::now()); });
    return future;
}

extern "C" {
int cuInit(unsigned) { return visible().empty() ? NO_DEVICE : SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuGetErrorName(int code, const char** name) { return *name = code == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "ERROR", SUCCESS; }
int cuGetErrorString(int code, const char** text) { return cuGetErrorName(code, text); }
int cuDeviceGetCount(int* count) { return *count = visible().size(), SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return ordinal < (int)visible().size() ? *device = visible()[ordinal], SUCCESS : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "Test Double"), SUCCESS; }
int cuDeviceGetUuid_v2(unsigned char* uuid, int device) { return memset(uuid, 0xa0 + device, 16), SUCCESS; }
// Attributes 75 and 76 are the compute capability.
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : attribute != 76, SUCCESS; }

int cuDevicePrimaryCtxRetain(void** retained, int device) { return *retained = (void*)(intptr_t)(device + 1), SUCCESS; }
int cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
int cuCtxGetCurrent(void** current) { return *current = context, SUCCESS; }
int cuCtxSetCurrent(void* current) { return context = current, SUCCESS; }
// cudarc calls it before a context's first stream, when there is nothing to wait for.
int cuCtxSynchronize() { return SUCCESS; }

int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, SUCCESS; }
int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
int cuStreamDestroy_v2(Stream*) { return SUCCESS; }
int cuStreamSynchronize(Stream* stream) { return mark(stream).wait(), SUCCESS; }
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    if (event->reached.valid()) stream->push([reached = event->reached] { reached.wait(); });
    return SUCCESS;
}

// Flag 2 turns timing off.
int cuEventCreate(Event** event, unsigned flags) { return *event = new Event{!(flags & 2), {}}, SUCCESS; }
int cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }
int cuEventRecord(Event* event, Stream* stream) { return event->reached = mark(stream), SUCCESS; }
int cuEventQuery(Event* event) { return require_context(), event->is_reached() ? SUCCESS : NOT_READY; }
int cuEventSynchronize(Event* event) { return require(event->is_reached(), "a thread blocks on an event, and could not abort"), SUCCESS; }
int cuEventElapsedTime_v2(float* milliseconds, Event* from, Event* to) {
    require(from->is_timed && to->is_timed, "an event that cannot time is asked for a time");
    *milliseconds = std::chrono::duration<float, std::milli>(to->reached.get() - from->reached.get()).count();
    return SUCCESS;
}
int cuEventElapsedTime(float* milliseconds, Event* from, Event* to) { return cuEventElapsedTime_v2(milliseconds, from, to); }

int cuMemAllocAsync(char** start, size_t bytes, Stream*) {
    *start = (char*)memset(malloc(bytes + 1), 0xcd, bytes);
    std::lock_guard lock(memory_mutex);
    return allocations[*start] = bytes, SUCCESS;
}
int cuMemFreeAsync(char* start, Stream* stream) {
    stream->push([start] {
        std::lock_guard lock(memory_mutex);
        allocations.erase(start);
        free(start);
    });
    return SUCCESS;
}
int cuMemsetD8Async(char* to, unsigned char value, size_t bytes, Stream* stream) {
    return stream->push([=] { require_device_memory(to, bytes), memset(to, value, bytes); }), SUCCESS;
}
int cuMemcpyDtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    stream->push([=] { require_device_memory(to, bytes), require_device_memory(from, bytes), memmove(to, from, bytes); });
    return SUCCESS;
}
int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    stream->push([to, staged = std::vector(from, from + bytes)] {
        nap(300);
        require_device_memory(to, staged.size());
        memcpy(to, staged.data(), staged.size());
    });
    return SUCCESS;
}
int cuMemcpyDtoHAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    stream->push([=] { require_device_memory(from, bytes), memcpy(to, from, bytes); });
    return cuStreamSynchronize(stream);
}
}
