// What the doubles of the driver and of NCCL share. Device memory is host memory, and a stream is a thread.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

// A broken rule ends the process, so that no error handling can hide it.
inline void require(bool holds, const char* rule) {
    if (holds) return;
    fprintf(stderr, "the CUDA double: %s\n", rule);
    abort();
}

inline void nap(int microseconds) { std::this_thread::sleep_for(std::chrono::microseconds(microseconds)); }

void require_context();
void require_device_memory(const void* start, size_t bytes);

class Stream {
public:
    Stream() {
        std::thread([this] {
            for (;;) take()();
        }).detach();
    }

    void push(std::function<void()> job) {
        require_context();
        std::lock_guard lock(mutex);
        jobs.push_back(std::move(job));
        changed.notify_one();
    }

private:
    std::function<void()> take() {
        std::unique_lock lock(mutex);
        changed.wait(lock, [this] { return !jobs.empty(); });
        auto job = std::move(jobs.front());
        jobs.pop_front();
        return job;
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> jobs;
};
