// The part of libcuda that PyCUDA and `device.py` call, on the host. Work runs at once, unless it
// is being captured. As in CUDA, a call needs a current context, and some spoil a capture.

#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

typedef unsigned long (*Entry)(const char*);
extern "C" bool run_grid(Entry, const char* parameters, const unsigned* sizes,
                         unsigned shared_bytes);

struct CUctx_st {};
struct CUgraph_st {
    std::vector<std::function<void()>> nodes;
    bool spoilt = false;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
    CUgraph_st* capture = nullptr;
};
struct CUevent_st {
    unsigned flags;
    std::chrono::steady_clock::time_point time;
};
struct CUfunc_st {
    Entry entry;
    int shared_limit = 48 << 10;
};
struct CUmod_st : CUfunc_st {};

namespace {

constexpr size_t TOTAL_BYTES = 2ul << 30;
CUctx_st primary;
thread_local std::vector<CUcontext> contexts;
thread_local CUgraph_st* capture;
std::map<CUdeviceptr, size_t> allocations;
size_t used_bytes;

template <class Work> CUresult in_context(Work work) {
    if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    work();
    return CUDA_SUCCESS;
}

template <class Work> CUresult outside_capture(Work work) {
    if (!capture) return in_context(work);
    capture->spoilt = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
    if (!stream) return CUDA_ERROR_INVALID_HANDLE;  // nothing of ours belongs on the default stream
    return in_context([&] { stream->capture ? stream->capture->nodes.push_back(work) : work(); });
}

template <class Item, class Other> CUresult give(Item* result, Other value) {
    *result = value;
    return CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, 13000); }
CUresult cuGetErrorString(CUresult error, const char** text) {
    return give(text, strdup(("error " + std::to_string(error)).c_str()));
}

CUresult cuGetProcAddress(const char* name, void** found, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
    void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *found = dlsym(self, (name + std::string("_v2")).c_str());
    if (!*found) *found = dlsym(self, name);
    if (!*found) *found = dlsym(self, (name + std::string("WithFlags")).c_str());
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int i) {
    return i ? CUDA_ERROR_INVALID_DEVICE : give(device, 0);
}
CUresult cuDeviceGetName(char* name, int, CUdevice) {
    return strcpy(name, "host emulator"), CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* id, int, CUdevice) {
    return strcpy(id, "0000:00:00.0"), CUDA_SUCCESS;
}
CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice) {
    return *major = 9, give(minor, 0);
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
    return give(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &primary); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return in_context([] { contexts.pop_back(); }); }
CUresult cuCtxGetCurrent(CUcontext* context) {
    return give(context, contexts.empty() ? nullptr : &primary);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    if (used_bytes + bytes > TOTAL_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
    return outside_capture([&] {
        *address = (CUdeviceptr)memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes);
        used_bytes += allocations[*address] = bytes;
    });
}
CUresult cuMemFree(CUdeviceptr address) {
    return outside_capture([&] { used_bytes -= allocations.at(address), free((void*)address); });
}
CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return in_context([&] { *free = TOTAL_BYTES - used_bytes, *total = TOTAL_BYTES; });
}
CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
    if (bytes > TOTAL_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
    return outside_capture([&] { *address = malloc(bytes); });
}
CUresult cuMemFreeHost(void* address) { return outside_capture([&] { free(address); }); }
CUresult cuPointerGetAttribute(void* ordinal, CUpointer_attribute, CUdeviceptr) {
    return give((int*)ordinal, 0);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { memcpy((void*)to, from, bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { memcpy(to, (void*)from, bytes); });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return cuMemcpyDtoHAsync((void*)to, from, bytes, stream);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
    return enqueue(stream, [=] { memset((void*)to, byte, bytes); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    return in_context([&] { *stream = new CUstream_st; });
}
CUresult cuStreamDestroy(CUstream) { return in_context([] {}); }
CUresult cuStreamSynchronize(CUstream) { return outside_capture([] {}); }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return in_context([] {}); }
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
    return enqueue(stream, [=] { function(data); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    return in_context([&] { *event = new CUevent_st{flags}; });
}
CUresult cuEventDestroy(CUevent event) { return in_context([&] { delete event; }); }
CUresult cuEventRecord(CUevent event, CUstream) {
    return in_context([&] { event->time = std::chrono::steady_clock::now(); });
}
CUresult cuEventQuery(CUevent) { return outside_capture([] {}); }
CUresult cuEventSynchronize(CUevent) { return outside_capture([] {}); }
CUresult cuEventElapsedTime(float* ms, CUevent start, CUevent end) {
    if ((start->flags | end->flags) & CU_EVENT_DISABLE_TIMING) return CUDA_ERROR_INVALID_HANDLE;
    return give(ms, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

// An image is the address of a host kernel's entry, in decimal.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
    return outside_capture([&] { *module = new CUmod_st{{(Entry)atol((const char*)image)}}; });
}
CUresult cuModuleUnload(CUmodule) { return in_context([] {}); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
    return give(function, module);
}
CUresult cuFuncSetBlockShape(CUfunction, int, int, int) { return in_context([] {}); }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction f) {
    return give(value, f->shared_limit);
}
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute, int value) {
    return give(&f->shared_limit, value);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared_bytes, CUstream stream, void**,
                        void** extra) {
    const std::string parameters((const char*)extra[1], *(size_t*)extra[3]);
    if (parameters.size() != f->entry(nullptr) || shared_bytes > f->shared_limit)
        return CUDA_ERROR_INVALID_VALUE;
    return enqueue(stream, [=] {
        const unsigned sizes[] = {gx, gy, gz, bx, by, bz};
        if (!run_grid(f->entry, parameters.data(), sizes, shared_bytes)) abort();
    });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    return outside_capture([&] { capture = stream->capture = new CUgraph_st; });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return give(status,
                stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    *graph = stream->capture;
    capture = stream->capture = nullptr;
    return (*graph)->spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    return in_context([&] { *executable = new CUgraphExec_st{*graph}; });
}
CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return delete executable, CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    return enqueue(stream, [=] {
        for (auto& node : executable->nodes) node();
    });
}
