// The arithmetic of the hot loop and of reductions, which must give the CPU's bits.
//
// Invariant: the test double compiles this file for the CPU, and plays a block's threads one after another, from the
// last to the first. So there are no headers of CUDA's, no atomics, and only thread 0 works after a barrier.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// In the order of `Element` and `Reduce` in rankbook-collective.
enum Element : u32 { U8, U32, I16, I32, I64, BF16, F16, F32, F64 };
enum Reduce : u32 { SUM, MEAN, MIN, MAX, PROD };

constexpr u32 BLOCK = 256;

#define FOR_EACH(i, count) for (u64 i = (u64)blockIdx.x * BLOCK + threadIdx.x; i < count; i += (u64)gridDim.x * BLOCK)

struct Half {
    u16 bits;

    __device__ explicit Half(float value) {
        u32 all = __float_as_uint(value), size = all & 0x7fffffff;
        if (size > 0x7f800000) {
            bits = 0x7e00;
        } else if (size >= 0x47800000) {
            bits = 0x7c00;
        } else if (size < 0x38800000) {
            // Beside 0.5, f32 has the spacing of f16's subnormals, so the addition does the rounding.
            bits = __float_as_uint(__uint_as_float(size) + 0.5f) - 0x3f000000;
        } else {
            bits = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
        }
        bits |= all >> 16 & 0x8000;
    }

    __device__ operator float() const {
        u32 size = bits & 0x7fff;
        u32 wide = size < 0x400 ? __float_as_uint(size * 0x1p-24f) : (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
        return __uint_as_float(wide | (u32)(bits & 0x8000) << 16);
    }
};

struct Brain {
    u16 bits;

    __device__ explicit Brain(float value) {
        u32 all = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    }

    __device__ operator float() const { return __uint_as_float((u32)bits << 16); }
};

__device__ float load(const void* values, Element element, u64 i) {
    switch (element) {
        case F16: return ((const Half*)values)[i];
        case BF16: return ((const Brain*)values)[i];
        case F32: return ((const float*)values)[i];
        default: return (float)((const double*)values)[i];
    }
}

__device__ void store(void* values, Element element, u64 i, float value) {
    switch (element) {
        case F16: ((Half*)values)[i] = Half(value); break;
        case BF16: ((Brain*)values)[i] = Brain(value); break;
        case F32: ((float*)values)[i] = value; break;
        default: ((double*)values)[i] = value;
    }
}

// Adds in a fixed order, so that a run repeats.
__device__ void sum_block(double own, double* sums) {
    __shared__ double of_threads[BLOCK];
    of_threads[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x == 0) {
        double sum = 0;
        for (u32 thread = 0; thread < BLOCK; thread++) sum += of_threads[thread];
        sums[blockIdx.x] = sum;
    }
}

// `fault` starts at 0.
extern "C" __global__ void accumulate(u64 count, const void* gradient, Element element, float* total, u32 first, double* fault) {
    FOR_EACH(i, count) {
        float sum = first ? load(gradient, element, i) : total[i] + load(gradient, element, i);
        total[i] = sum;
        if ((__float_as_uint(sum) & 0x7f800000) == 0x7f800000) *fault = 1;
    }
}

// Leaves one sum of squares for each block.
extern "C" __global__ void unscale(u64 count, float* gradient, double factor, double* squares) {
    double own = 0;
    FOR_EACH(i, count) {
        float value = (float)(gradient[i] * factor);
        gradient[i] = value;
        own += (double)value * value;
    }
    sum_block(own, squares);
}

// Runs as one block.
extern "C" __global__ void add_up(u64 count, const double* values, double* sum) {
    double own = 0;
    FOR_EACH(i, count) own += values[i];
    sum_block(own, sum);
}

// `velocity` is null if there is no momentum.
extern "C" __global__ void sgd(u64 count, float* master, void* working, Element element, const float* gradient, float clip,
                               float* velocity, float lr, float momentum, float weight_decay) {
    FOR_EACH(i, count) {
        float weight = master[i], slope = gradient[i] * clip + weight_decay * weight;
        if (velocity) velocity[i] = slope = momentum * velocity[i] + slope;
        master[i] = weight -= lr * slope;
        store(working, element, i, weight);
    }
}

extern "C" __global__ void adamw(u64 count, float* master, void* working, Element element, const float* gradient, float clip,
                                 float* means, float* variances, float keep, float mean_rate, float beta2,
                                 float variance_rate, float step_size, float correction, float eps) {
    FOR_EACH(i, count) {
        float slope = gradient[i] * clip;
        float mean = means[i] + (slope - means[i]) * mean_rate;
        float variance = variances[i] * beta2 + slope * slope * variance_rate;
        float weight = master[i] * keep - step_size * (mean / (sqrtf(variance) / correction + eps));
        means[i] = mean;
        variances[i] = variance;
        master[i] = weight;
        store(working, element, i, weight);
    }
}

template <class T, class Wide>
__device__ void combine_floats(u64 count, void* out, const void* parts, u32 ranks, Reduce reduce) {
    FOR_EACH(i, count) {
        Wide total = ((const T*)parts)[i];
        for (u32 rank = 1; rank < ranks; rank++) {
            Wide value = ((const T*)parts)[rank * count + i];
            if (reduce == SUM || reduce == MEAN) {
                total += value;
            } else if (reduce == PROD) {
                total *= value;
            } else if (value != value || (reduce == MIN ? value < total : value > total)) {
                total = value;
            }
        }
        ((T*)out)[i] = T(reduce == MEAN ? total / (Wide)ranks : total);
    }
}

template <class T>
__device__ void combine_integers(u64 count, void* out, const void* parts, u32 ranks, Reduce reduce) {
    FOR_EACH(i, count) {
        // A mean is summed as quotients and remainders, which cannot overflow.
        long long total = 0, rest = 0, divisor = ranks;
        for (u32 rank = 0; rank < ranks; rank++) {
            long long value = ((const T*)parts)[rank * count + i];
            if (reduce == MEAN) {
                total += value / divisor;
                rest += value % divisor;
            } else if (rank == 0 || (reduce == MIN && value < total) || (reduce == MAX && value > total)) {
                total = value;
            } else if (reduce == SUM || reduce == PROD) {
                total = reduce == SUM ? (u64)total + (u64)value : (u64)total * (u64)value;
            }
        }
        if (reduce == MEAN) {
            total += rest / divisor;
            rest %= divisor;
            total += (total < 0 && rest > 0) - (total > 0 && rest < 0);
        }
        ((T*)out)[i] = (T)total;
    }
}

// `parts` has `count` elements from each rank, in rank order.
extern "C" __global__ void combine(u64 count, void* out, const void* parts, u32 ranks, Element element, Reduce reduce) {
    switch (element) {
        case U8: return combine_integers<unsigned char>(count, out, parts, ranks, reduce);
        case U32: return combine_integers<u32>(count, out, parts, ranks, reduce);
        case I16: return combine_integers<short>(count, out, parts, ranks, reduce);
        case I32: return combine_integers<int>(count, out, parts, ranks, reduce);
        case I64: return combine_integers<long long>(count, out, parts, ranks, reduce);
        case BF16: return combine_floats<Brain, float>(count, out, parts, ranks, reduce);
        case F16: return combine_floats<Half, float>(count, out, parts, ranks, reduce);
        case F32: return combine_floats<float, float>(count, out, parts, ranks, reduce);
        case F64: return combine_floats<double, double>(count, out, parts, ranks, reduce);
    }
}
