// NCCL, as strict as its manual allows. Each call is left in progress, and reaches its stream only when it is polled.
// Sums are not in rank order. A rank that is waited for is waited for until the abort.
//
// Messages are files in a folder that the unique id names, so ranks may be threads or processes.

#include <unistd.h>

#include <climits>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "device.h"

enum { CUDA_ERROR = 1, INVALID_USAGE = 5, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
enum { UINT8 = 1, FLOAT32 = 7, FLOAT64 = 8 };
// In the order of `Fault` in lib.rs.
enum Fault { NONE, FAIL_LATER, FAIL_AT_ONCE, HANG };

struct UniqueId {
    char prefix[128];
};

// As in NCCL 2.26, whose last field lies where earlier versions have padding. NCCL reads `size` bytes of it.
struct Config {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_ctas, max_ctas;
    const char* net_name;
    int split_share, traffic_class;
};

struct Aborted {};
using Job = std::function<void()>;

struct Comm {
    std::string prefix;
    int rank, size;
    Device& device;
    std::atomic<bool> is_aborted{}, is_in_use{}, has_failed_on_stream{};
    int error = SUCCESS;
    // What is left of the call in progress. It says whether it is done.
    std::function<bool()> progress;
    std::vector<int> sent = std::vector<int>(size), received = std::vector<int>(size);

    std::string path(int from, int to, int number) const {
        return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    }

    // `call` describes the call, and must be equal at both ends.
    void send(int peer, const std::string& call, const char* from, size_t bytes) {
        auto name = path(rank, peer, sent[peer]++);
        (std::ofstream(name + ".part") << call << ' ' << bytes << '\n').write(from, bytes);
        rename((name + ".part").c_str(), name.c_str());
    }

    void receive(int peer, const std::string& call, char* to, size_t bytes) {
        auto name = path(peer, rank, received[peer]++);
        wait_until([&] { return access(name.c_str(), F_OK) == 0; });
        std::ifstream file(name);
        std::string theirs;
        getline(file, theirs);
        require(theirs == call + ' ' + std::to_string(bytes), "differs between the ranks", "an NCCL call");
        file.read(to, bytes);
        unlink(name.c_str());
    }

    void wait_until(std::function<bool()> holds) const {
        for (; !holds(); nap(100)) {
            if (is_aborted) throw Aborted{};
        }
    }
};

struct Use {
    Comm* comm;

    explicit Use(Comm* comm) : comm(comm) {
        require(!comm->is_aborted, "uses a communicator after its abort");
        require(!comm->is_in_use.exchange(true), "uses a communicator while another thread does");
    }
    ~Use() { comm->is_in_use = false; }
};

// Names its memory as the call reaches the stream, and returns what the stream will run.
using Transfer = std::function<Job(Work&)>;

static thread_local Fault planted;
static thread_local long calls_before_fault;
static thread_local std::string last_error;
static thread_local struct Group {
    bool is_open;
    Comm* comm;
    Stream* stream;
    std::vector<Transfer> sends, receives;
} group;

// Two communicators that run on one GPU at the same time can deadlock, so each call must wait for the one before.
static void require_one_order(Comm* comm, Work& work) {
    static auto& last_calls = *new std::map<Device*, std::pair<Comm*, Stamp>>;
    auto [earlier, stamp] = std::exchange(last_calls[&comm->device], {comm, work.stamp()});
    require(!earlier || earlier->is_aborted || work.stream.clock.covers(stamp), "may run at the same time as another", work.name);
}

static int submit(Comm* comm, Stream* stream, Transfer transfer) {
    Use use(comm);
    require(!comm->progress && !group.is_open, "is made while another is in progress", "an NCCL call");
    if (current_device().error) return last_error = "the context has failed", CUDA_ERROR;
    Fault fault = calls_before_fault-- > 0 ? NONE : std::exchange(planted, NONE);
    comm->progress = [=, polls = 0]() mutable {
        if (++polls < 2) return false;
        Work work(stream, "an NCCL call");
        counts().launches++;
        require_one_order(comm, work);
        if (fault == FAIL_AT_ONCE) comm->error = REMOTE_ERROR;
        work.queue([comm, fault, job = transfer(work)] {
            try {
                if (fault == FAIL_LATER) comm->has_failed_on_stream = true;
                comm->wait_until([&] { return fault == NONE && !comm->is_aborted; });
                job();
            } catch (Aborted) {
            }
        });
        return true;
    };
    return IN_PROGRESS;
}

// Each peer is sent `count` elements, which lie `stride` elements after the last peer's.
template <class T>
static int sum(const char* call, Address source, size_t stride, Address target, size_t count, Comm* comm, Stream* stream) {
    return submit(comm, stream, [=](Work& work) {
        size_t bytes = count * sizeof(T);
        const char* from = work.read(source, (comm->size - 1) * stride * sizeof(T) + bytes);
        return [=, to = work.write(target, bytes)] {
            for (int peer = 0; peer < comm->size; peer++) comm->send(peer, call, from + peer * stride * sizeof(T), bytes);
            std::vector<T> total(count), part(count);
            for (int peer = comm->size; peer-- > 0;) {
                comm->receive(peer, call, (char*)part.data(), bytes);
                for (size_t i = 0; i < count; i++) total[i] += part[i];
            }
            memcpy(to, total.data(), bytes);
        };
    });
}

static auto sum_of(int type, int op) {
    require(op == 0 && (type == FLOAT32 || type == FLOAT64), "gives NCCL a reduction whose result is not the CPU's");
    return type == FLOAT32 ? sum<float> : sum<double>;
}

static void require_apart_or_in_place(Address own, Address all, size_t bytes, const Comm* comm) {
    bool is_apart = own + bytes <= all || all + bytes * comm->size <= own;
    require(is_apart || own == all + bytes * comm->rank, "has buffers that overlap, but not at this rank's block");
}

static Group& grouped(int type, Comm* comm, Stream* stream) {
    require(group.is_open && type == UINT8, "sends or receives outside a group, where it could deadlock");
    group.comm = comm, group.stream = stream;
    return group;
}

// NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes it believe that they are on different hosts.
static size_t gpu_identity() {
    const char* host = getenv("NCCL_HOSTID");
    return std::hash<std::string>{}(host ? host : "") + current_device().number;
}

extern "C" {
void cudaOnHostPlantFault(Fault fault, int sound_calls) { planted = fault, calls_before_fault = sound_calls; }

int ncclGetVersion(int* version) { return *version = 22809, SUCCESS; }
const char* ncclGetLastError(Comm*) { return last_error.c_str(); }

int ncclGetUniqueId(UniqueId* id) {
    static std::atomic<int> count;
    long long now = std::chrono::system_clock::now().time_since_epoch().count();
    memset(id, 0, sizeof *id);
    return snprintf(id->prefix, sizeof *id, "%lld-%d-%d", now, getpid(), count++), SUCCESS;
}

int ncclCommInitRankConfig(Comm** made, int size, UniqueId id, int rank, const Config* config) {
    require(config->magic == 0xcafebeef && config->size >= offsetof(Config, traffic_class), "has no initialised configuration");
    require(config->size == offsetof(Config, traffic_class) || config->traffic_class == INT_MIN, "passes padding as a traffic class");
    require(config->blocking == 0, "makes a communicator that blocks, and so cannot be aborted");
    Comm* comm = *made = new Comm{MAIL_FOLDER "/" + std::string(id.prefix), rank, size, current_device()};
    size_t own = gpu_identity();
    for (int peer = 0; peer < size; peer++) comm->send(peer, "init", (char*)&own, sizeof own);
    comm->progress = [comm, own, peer = 0]() mutable {
        if (size_t theirs; access(comm->path(peer, comm->rank, 0).c_str(), F_OK) == 0) {
            comm->receive(peer, "init", (char*)&theirs, sizeof theirs);
            if (peer++ != comm->rank && theirs == own) comm->error = INVALID_USAGE;
        }
        return peer == comm->size;
    };
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(Comm* comm, int* state) {
    Use use(comm);
    // This is read first, so that the poll which queues a call never sees it fail, however fast the stream is.
    if (comm->has_failed_on_stream) comm->error = REMOTE_ERROR;
    if (comm->progress && comm->progress()) comm->progress = nullptr;
    if (comm->error) last_error = comm->error == INVALID_USAGE ? "two ranks are on one GPU" : "a fault was planted";
    return *state = comm->error ? comm->error : comm->progress ? int(IN_PROGRESS) : SUCCESS, SUCCESS;
}

int ncclCommAbort(Comm* comm) { return Use(comm), comm->is_aborted = true, SUCCESS; }

int ncclAllReduce(Address source, Address target, size_t count, int type, int op, Comm* comm, Stream* stream) {
    return sum_of(type, op)("all_reduce", source, 0, target, count, comm, stream);
}

int ncclReduceScatter(Address source, Address target, size_t count, int type, int op, Comm* comm, Stream* stream) {
    require_apart_or_in_place(target, source, count * (type == FLOAT32 ? 4 : 8), comm);
    return sum_of(type, op)("reduce_scatter", source, count, target, count, comm, stream);
}

int ncclBroadcast(Address source, Address target, size_t bytes, int type, int root, Comm* comm, Stream* stream) {
    require(type == UINT8, "broadcasts something other than bytes");
    return submit(comm, stream, [=](Work& work) {
        return [=, from = work.read(source, bytes), to = work.write(target, bytes)] {
            for (int peer = 0; comm->rank == root && peer < comm->size; peer++) comm->send(peer, "broadcast", from, bytes);
            comm->receive(root, "broadcast", to, bytes);
        };
    });
}

int ncclAllGather(Address source, Address target, size_t bytes, int type, Comm* comm, Stream* stream) {
    require(type == UINT8, "gathers something other than bytes");
    require_apart_or_in_place(source, target, bytes, comm);
    return submit(comm, stream, [=](Work& work) {
        return [=, from = work.read(source, bytes), to = work.write(target, bytes * comm->size)] {
            for (int peer = 0; peer < comm->size; peer++) comm->send(peer, "all_gather", from, bytes);
            for (int peer = 0; peer < comm->size; peer++) comm->receive(peer, "all_gather", to + peer * bytes, bytes);
        };
    });
}

int ncclGroupStart() { return group = {true}, SUCCESS; }

int ncclSend(Address source, size_t bytes, int type, int peer, Comm* comm, Stream* stream) {
    grouped(type, comm, stream).sends.push_back([=](Work& work) {
        return [=, from = work.read(source, bytes)] { comm->send(peer, "send", from, bytes); };
    });
    return SUCCESS;
}

int ncclRecv(Address target, size_t bytes, int type, int peer, Comm* comm, Stream* stream) {
    grouped(type, comm, stream).receives.push_back([=](Work& work) {
        return [=, to = work.write(target, bytes)] { comm->receive(peer, "send", to, bytes); };
    });
    return SUCCESS;
}

int ncclGroupEnd() {
    auto closed = std::exchange(group, {});
    return submit(closed.comm, closed.stream, [closed](Work& work) {
        std::vector<Job> jobs;
        for (auto& transfers : {closed.sends, closed.receives}) {
            for (auto& transfer : transfers) jobs.push_back(transfer(work));
        }
        return [jobs] {
            for (auto& job : jobs) job();
        };
    });
}
}
