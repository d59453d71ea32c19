// The driver's modules: rankbook's own kernels, compiled for the CPU, with two loops that play the grid.

#include <cmath>
#include <map>
#include <string>
#include <tuple>

#include "double.h"

#define __global__
#define __device__
#define __shared__ static thread_local
#define __syncthreads()

static thread_local struct { unsigned x; } threadIdx, blockIdx, gridDim;

template <class To, class From>
static To bits_as(From from) {
    To to;
    return memcpy(&to, &from, sizeof to), to;
}
#define __float_as_uint bits_as<unsigned, float>
#define __uint_as_float bits_as<float, unsigned>

#include "../../src/kernels.cu"

// Copies the arguments, and gives what one thread does with them.
using Function = std::function<std::function<void()>(void**)>;

template <class... Parameters>
static Function* function_of(void (*kernel)(Parameters...)) {
    return new Function([kernel](void** arguments) {
        std::tuple<Parameters...> values{*(Parameters*)*arguments++...};
        return [=] { std::apply(kernel, values); };
    });
}

extern "C" {
int cuModuleLoadData(void** module, const void*) { return *module = module, 0; }
int cuModuleUnload(void*) { return 0; }

int cuModuleGetFunction(Function** function, void*, const char* name) {
#define KERNEL(name) {#name, function_of(name)}
    static const std::map<std::string, Function*> kernels = {
        KERNEL(accumulate), KERNEL(unscale), KERNEL(add_up), KERNEL(sgd), KERNEL(adamw), KERNEL(combine),
    };
    return *function = kernels.at(name), 0;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
                   Stream* stream, void** arguments, void**) {
    require(blocks > 0 && threads == BLOCK, "a launch has no blocks, or blocks of the wrong size");
    stream->push([blocks, thread = (*function)(arguments)] {
        gridDim.x = blocks;
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
            for (threadIdx.x = BLOCK; threadIdx.x-- > 0;) thread();
        }
    });
    return 0;
}
}
