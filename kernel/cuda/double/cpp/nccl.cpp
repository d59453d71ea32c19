// NCCL, as strict as its manual allows. Each call is left in progress, and reaches its stream only when it is polled.
// Sums are not in rank order. A rank that is waited for is waited for until the abort.
//
// Messages are files in a folder that the unique id names, so ranks may be threads or processes.

#include <unistd.h>

#include <atomic>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "double.h"

enum { SUCCESS = 0, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
enum { UINT8 = 1, FLOAT32 = 7, FLOAT64 = 8 };
// In the order of `Fault` in lib.rs.
enum Fault { NONE, FAIL, HANG };

struct UniqueId {
    char prefix[128];
};

struct Config {
    size_t size;
    unsigned magic, version;
    int blocking;
};

struct Aborted {};

struct Comm {
    std::string prefix;
    int rank, size;
    std::atomic<bool> is_aborted{}, is_in_use{};
    std::atomic<int> error{};
    // What is left of the call in progress. It says whether it is done.
    std::function<bool()> progress;
    std::vector<int> sent = std::vector<int>(size), received = std::vector<int>(size);

    std::string path(int from, int to, int number) const {
        return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    }

    // `call` describes the call, and must be equal at both ends.
    void send(int peer, const std::string& call, const char* from, size_t bytes) {
        require_device_memory(from, bytes);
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
        require(theirs == call + ' ' + std::to_string(bytes), "the ranks make NCCL calls that differ");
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
        require(!comm->is_aborted, "a communicator is used after its abort");
        require(!comm->is_in_use.exchange(true), "two threads use a communicator at once");
    }
    ~Use() { comm->is_in_use = false; }
};

static thread_local Fault planted;
static thread_local struct Group {
    bool is_open;
    Comm* comm;
    Stream* stream;
    std::vector<std::function<void()>> sends, receives;
} group;

static int submit(Comm* comm, Stream* stream, std::function<void()> work) {
    Use use(comm);
    require_context();
    require(!comm->progress && !group.is_open, "a call is made while another is in progress");
    auto job = [comm, work, fault = std::exchange(planted, NONE)] {
        try {
            if (fault == FAIL) comm->error = REMOTE_ERROR;
            comm->wait_until([&] { return fault == NONE && !comm->is_aborted; });
            work();
        } catch (Aborted) {
        }
    };
    comm->progress = [=, polls = 0]() mutable { return ++polls > 1 && (stream->push(job), true); };
    return IN_PROGRESS;
}

template <class T>
static int sum(const char* call, const char* from, size_t stride, char* to, size_t count, Comm* comm, Stream* stream) {
    return submit(comm, stream, [=] {
        for (int peer = 0; peer < comm->size; peer++) comm->send(peer, call, from + peer * stride * sizeof(T), count * sizeof(T));
        std::vector<T> total(count), part(count);
        for (int peer = comm->size; peer-- > 0;) {
            comm->receive(peer, call, (char*)part.data(), count * sizeof(T));
            for (size_t i = 0; i < count; i++) total[i] += part[i];
        }
        require_device_memory(to, count * sizeof(T));
        memcpy(to, total.data(), count * sizeof(T));
    });
}

static auto sum_of(int type, int op) {
    require(op == 0 && (type == FLOAT32 || type == FLOAT64), "NCCL is given a reduction whose result is not the CPU's");
    return type == FLOAT32 ? sum<float> : sum<double>;
}

static void require_apart_or_in_place(const char* own, const char* all, size_t bytes, const Comm* comm) {
    bool is_apart = own + bytes <= all || all + bytes * comm->size <= own;
    require(is_apart || own == all + bytes * comm->rank, "buffers overlap, but not at this rank's block");
}

static Group& grouped(int type, Comm* comm, Stream* stream) {
    require(group.is_open && type == UINT8, "a send or a receive is outside a group, where it could deadlock");
    group.comm = comm, group.stream = stream;
    return group;
}

extern "C" {
void doublePlantFault(Fault fault) { planted = fault; }

int ncclGetVersion(int* version) { return *version = 22809, SUCCESS; }
const char* ncclGetLastError(Comm*) { return "the double was asked to fail"; }

int ncclGetUniqueId(UniqueId* id) {
    static std::atomic<int> count;
    memset(id, 0, sizeof *id);
    return snprintf(id->prefix, sizeof *id, "%d-%d", getpid(), count++), SUCCESS;
}

int ncclCommInitRankConfig(Comm** made, int size, UniqueId id, int rank, const Config* config) {
    require_context();
    require(config->magic == 0xcafebeef && config->size == 48, "the configuration is not initialised");
    require(config->blocking == 0, "a communicator that blocks cannot be aborted");
    Comm* comm = *made = new Comm{MAIL_FOLDER "/" + std::string(id.prefix), rank, size};
    for (int peer = 0; peer < size; peer++) comm->send(peer, "init", nullptr, 0);
    comm->progress = [comm, peer = 0]() mutable {
        if (access(comm->path(peer, comm->rank, 0).c_str(), F_OK) == 0) comm->receive(peer++, "init", nullptr, 0);
        return peer == comm->size;
    };
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(Comm* comm, int* state) {
    Use use(comm);
    if (comm->progress && comm->progress()) comm->progress = nullptr;
    return *state = comm->error ? comm->error.load() : comm->progress ? IN_PROGRESS : SUCCESS, SUCCESS;
}

int ncclCommAbort(Comm* comm) { return Use(comm), comm->is_aborted = true, SUCCESS; }

int ncclAllReduce(const char* from, char* to, size_t count, int type, int op, Comm* comm, Stream* stream) {
    return sum_of(type, op)("all_reduce", from, 0, to, count, comm, stream);
}

int ncclReduceScatter(const char* from, char* to, size_t count, int type, int op, Comm* comm, Stream* stream) {
    require_apart_or_in_place(to, from, count * (type == FLOAT32 ? 4 : 8), comm);
    return sum_of(type, op)("reduce_scatter", from, count, to, count, comm, stream);
}

int ncclBroadcast(const char* from, char* to, size_t bytes, int type, int root, Comm* comm, Stream* stream) {
    require(type == UINT8, "the double moves only bytes");
    return submit(comm, stream, [=] {
        for (int peer = 0; comm->rank == root && peer < comm->size; peer++) comm->send(peer, "broadcast", from, bytes);
        require_device_memory(to, bytes);
        comm->receive(root, "broadcast", to, bytes);
    });
}

int ncclAllGather(const char* from, char* to, size_t bytes, int type, Comm* comm, Stream* stream) {
    require(type == UINT8, "the double moves only bytes");
    require_apart_or_in_place(from, to, bytes, comm);
    return submit(comm, stream, [=] {
        for (int peer = 0; peer < comm->size; peer++) comm->send(peer, "all_gather", from, bytes);
        require_device_memory(to, bytes * comm->size);
        for (int peer = 0; peer < comm->size; peer++) comm->receive(peer, "all_gather", to + peer * bytes, bytes);
    });
}

int ncclGroupStart() { return group = {true}, SUCCESS; }

int ncclSend(const char* from, size_t bytes, int type, int peer, Comm* comm, Stream* stream) {
    return grouped(type, comm, stream).sends.push_back([=] { comm->send(peer, "send", from, bytes); }), SUCCESS;
}

int ncclRecv(char* to, size_t bytes, int type, int peer, Comm* comm, Stream* stream) {
    auto receive = [=] { require_device_memory(to, bytes), comm->receive(peer, "send", to, bytes); };
    return grouped(type, comm, stream).receives.push_back(receive), SUCCESS;
}

int ncclGroupEnd() {
    auto closed = std::exchange(group, {});
    return submit(closed.comm, closed.stream, [closed] {
        for (auto& send : closed.sends) send();
        for (auto& receive : closed.receives) receive();
    });
}
}
