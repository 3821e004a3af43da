// The task that has the HTTP server's sockets. It runs no query, and waits for nothing but all of them at once.
#include "control/server/jobs.hpp"
#include "control/server/shared.hpp"
#include "core/hash.hpp"
#include "live/worker/signals.hpp"
#include "pg/fence.hpp"

#include <sys/resource.h>

extern "C" {
#include "mb/pg_wchar.h"
#include "postmaster/interrupt.h"
#include "storage/fd.h"
}

namespace trickle::control {

namespace {

/// Empty for no file.
const char *contents_of(const char *path) {
    constexpr int max_size = 256 * 1024;
    if (*path == '\0')
        return "";
    FILE *file = AllocateFile(path, PG_BINARY_R);
    if (file == nullptr)
        ereport(ERROR, errcode_for_file_access(), errmsg("could not open file \"%s\": %m", path));
    char *text = pg::make_array<char>(max_size + 1);
    std::size_t size = fread(text, 1, max_size, file);
    FreeFile(file);
    if (size == 0)
        ereport(ERROR, errcode(ERRCODE_CONFIG_FILE_ERROR), errmsg("file \"%s\" is empty", path));
    return text;
}

uint32 read_signal(uint32 number) noexcept {
    return live::Signal::numbered(number).glance();
}

uint32 count_news() noexcept {
    return live::Signal::of_any_result().read();
}

std::span<const uint32> enlisted_databases() noexcept {
    static decltype(http_shared->databases) copy;
    return copy = with_mutex([] { return http_shared->databases; });
}

/// The usual limit of 1,024 is for programs that use select().
void allow_many_descriptors() {
    if (rlimit limit; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

class Front {
  public:
    /// Listens as the settings and their files now say. A mistake in the files leaves it as it was.
    void configure() {
        const HttpConfiguration &own = http_settings;
        HttpSettings settings{own.address,
                              own.port,
                              own.max_connections,
                              own.requests_per_second,
                              own.cors_origins,
                              contents_of(own.certificate_file),
                              contents_of(own.key_file),
                              read_signal,
                              count_news,
                              enlisted_databases,
                              issuing_database};
        core::Digest digest;
        for (const char *text : {settings.address, settings.cors_origins, settings.certificate, settings.key})
            digest.add(text);
        for (int number : {settings.port, settings.max_connections, settings.requests_per_second})
            digest.add(number);
        if (server_ && digest.value() == configured_)
            return;
        close();
        auto open = reinterpret_cast<OpenHttpServer>(
            load_external_function("trickle_http", "trickle_http_open", true, nullptr));
        events_ = pg::make_wait_event_set(3);
        server_ = pg::call_core([&] { return open(settings); });
        AddWaitEventToSet(events_, WL_LATCH_SET, PGINVALID_SOCKET, MyLatch, nullptr);
        AddWaitEventToSet(events_, WL_EXIT_ON_PM_DEATH, PGINVALID_SOCKET, nullptr, nullptr);
        AddWaitEventToSet(events_, WL_SOCKET_READABLE, server_->descriptor(), nullptr, nullptr);
        configured_ = digest.value();
        ereport(LOG, errmsg("trickle is listening for %s on %s, port %d", *settings.key ? "HTTPS" : "HTTP",
                            settings.address, settings.port));
    }

    void close() {
        jobs_.abandon_all();
        if (WaitEventSet *old = std::exchange(events_, nullptr))
            FreeWaitEventSet(old);
        if (HttpServer *old = std::exchange(server_, nullptr))
            old->destroy();
    }

    bool is_open() const { return server_ != nullptr; }

    void serve() {
        jobs_.collect(*server_);
        long timeout = pg::call_core([&] { return server_->run(); });
        timeout = std::min(timeout, jobs_.submit(*server_));
        WaitEvent event;
        WaitEventSetWait(events_, timeout, &event, 1, PG_WAIT_EXTENSION);
    }

  private:
    HttpServer *server_ = nullptr;
    /// Kept, since Linux walks all the sockets whenever the server's descriptor is added to a set.
    WaitEventSet *events_ = nullptr;
    uint64 configured_ = 0;
    Jobs jobs_;
};

void show_problem(const ErrorData *error, bool is_open) {
    decltype(http_shared->problem) shown = {};
    if (error)
        memcpy(shown.data(), error->message,
               pg_mbcliplen(error->message, static_cast<int>(strlen(error->message)), shown.size() - 1));
    if (auto old = with_mutex([&] { return std::exchange(http_shared->problem, is_open ? decltype(shown){} : shown); });
        error && old != shown)
        ereport(WARNING, errcode(error->sqlerrcode),
                errmsg("trickle could not set up its HTTP server: %s", error->message),
                error->hint ? errhint("%s", error->hint) : 0);
}

worker::Round run_front(const worker::Run &run) {
    // It spends its life in a wait of its own, and has no work that could not wait for the next look at this.
    pqsignal(SIGTERM, SignalHandlerForShutdownRequest);
    allow_many_descriptors();
    Front &front = run.state<Front>();
    before_shmem_exit([](int, Datum own) { reinterpret_cast<Front *>(DatumGetPointer(own))->close(); },
                      PointerGetDatum(&front));
    MemoryContextSwitchTo(pg::make_context("trickle http"));
    for (bool has_new_settings = true; http_settings.port != 0; MemoryContextReset(CurrentMemoryContext)) {
        if (has_new_settings || !front.is_open()) {
            ErrorData *error = pg::catch_error([&] { front.configure(); });
            show_problem(error, front.is_open());
        }
        if (front.is_open())
            front.serve();
        else
            WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, 1000, PG_WAIT_EXTENSION);
        has_new_settings = pg::after_wait();
    }
    front.close();
    return {};
}

core::Microseconds keep_listening() {
    // Until the first surveys have found the token issuers, a good JWT would be refused, and a browser would give up.
    static const core::Microseconds patience_ends = pg::now() + 3 * core::second;
    if (http_settings.port != 0 && pg::now() < patience_ends && worker::is_surveying())
        return pg::now() + 10 * core::millisecond;
    if (worker::Task front(listening); http_settings.port != 0 && !front.status().exists)
        front.summon();
    return worker::never;
}

} // namespace

const worker::Kind listening = {.name = "http",
                                .run = run_front,
                                .affinity = core::Affinity::Exclusive,
                                .supervise = keep_listening,
                                .follows = &live::requerying,
                                .has_database = false};

} // namespace trickle::control
