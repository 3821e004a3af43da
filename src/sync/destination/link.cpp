#include "sync/destination/link.hpp"

#include "pg/fence.hpp"
#include "pg/session/process.hpp"
#include "sync/mapping/renderer.hpp"
#include "relay/control.hpp"
#include "pg/values/json.hpp"
#include "worker/task.hpp"

extern "C" {
#include "catalog/pg_enum.h"
#include "commands/dbcommands.h"
}

namespace trickle::sync {

namespace {

constexpr core::Microseconds glance = core::second;
/// How long a destination has to connect while others wait for the process.
constexpr core::Microseconds patience = 5 * core::second;

struct KeptCheckpoint {
    Oid server;
    const char *sync;
    const char *text;
};

const relay::ControlTable<KeptCheckpoint> kept_checkpoints("kept_checkpoint",
                                                           [](KeptCheckpoint &row, pg::Columns &column) {
                                                               column("server", row.server);
                                                               column("sync", row.sync);
                                                               column("checkpoint", row.text);
                                                           });

/// With its records as a module of that version expects them.
TrickleBatch fitted(TrickleBatch batch, uint32 version) {
    batch.record_size = version < 2 ? offsetof(TrickleRecord, committed_at) : sizeof(TrickleRecord);
    if (batch.record_size < sizeof(TrickleRecord)) {
        char *shorter = pg::make_array<char>(batch.record_count * batch.record_size);
        for (std::size_t i = 0; i < batch.record_count; i++)
            memcpy(shorter + i * batch.record_size, &batch.records[i], batch.record_size);
        batch.records = reinterpret_cast<const TrickleRecord *>(shorter);
    }
    return batch;
}

TrickleTarget describe(const Target &target, TextStore &store) {
    auto *columns = pg::make_array<TrickleColumn>(target.columns.size());
    for (int i = 0; i < target.columns.size(); i++)
        columns[i] = {store.keep(target.columns[i]).data, store.keep(target.types[i]).data};
    return {.name = store.keep(target.name).data,
            .source = store.keep(target.source).data,
            .columns = columns,
            .column_count = target.columns.span().size(),
            .key = target.key.begin(),
            .key_count = target.key.span().size(),
            .is_named = target.is_named,
            .is_keyed = target.is_keyed,
            .key_may_be_null = target.key_may_be_null};
}

/// A thread inherits its creator's mask, and a signal that it took would be handled beside the backend's own code.
void block_signals(sigset_t *usual) {
    sigset_t all;
    sigfillset(&all);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT})
        sigdelset(&all, fault);
    sigprocmask(SIG_BLOCK, &all, usual);
}

} // namespace

template <class Work>
bool Link::guard(Work work) {
    if (error_)
        return false;
    MemoryContext context = CurrentMemoryContext;
    PG_TRY();
    { work(); }
    PG_CATCH();
    {
        MemoryContextSwitchTo(context);
        error_ = CopyErrorData();
        FlushErrorState();
    }
    PG_END_TRY();
    return error_ == nullptr;
}

TrickleHost Link::make_host() {
    return {.option = [](TrickleHost *host, const char *name) { return of(host).endpoint_.option(name); },
            .wait = [](TrickleHost *host, int32 socket, int32 events,
                       int32 milliseconds) { return of(host).wait(socket, events, milliseconds); },
            .meanwhile =
                [](TrickleHost *host) {
                    Link &link = of(host);
                    Visitor visitor = link.record_count_ > 0 ? std::exchange(link.visitor_, {}) : Visitor{};
                    sigprocmask(SIG_SETMASK, &link.usual_signals_, nullptr);
                    if (visitor.visit)
                        link.guard([&] { visitor.visit(visitor.argument, nullptr); });
                    block_signals(nullptr);
                },
            .fail =
                [](TrickleHost *host, const char *message) {
                    of(host).guard([&] { of(host).failure_ = of(host).endpoint_.fit_to_show(message); });
                },
            .warn =
                [](TrickleHost *host, const char *message) {
                    const Endpoint &endpoint = of(host).endpoint_;
                    of(host).guard([&] {
                        ereport(WARNING, errmsg("server \"%s\": %s", endpoint.name, endpoint.fit_to_show(message)));
                        if (of(host).record_count_ > 0)
                            of(host).warning_ =
                                MemoryContextStrdup(GetMemoryChunkContext(host), endpoint.fit_to_show(message));
                    });
                },
            .reject =
                [](TrickleHost *host, std::size_t record, const char *message) {
                    of(host).reject({record, message});
                },
            .found =
                [](TrickleHost *host, const TrickleRecord *row) {
                    Link &link = of(host);
                    return link.record_count_ == 0 && link.visitor_.visit &&
                           link.guard([&] { link.visitor_.visit(link.visitor_.argument, row); });
                },
            .labels =
                [](TrickleHost *host, uint32 target, std::size_t column) {
                    const char *const *labels = nullptr;
                    of(host).guard([&] { labels = of(host).labels_of(target, column); });
                    return labels;
                },
            .previous_name =
                [](TrickleHost *host, uint32 target, std::size_t column) {
                    const char *name = nullptr;
                    if (const Targets &targets = of(host).targets_; std::cmp_less(target, targets.all.size()))
                        if (const Target &own = targets.all[static_cast<int>(target)];
                            std::cmp_less(column, own.previous_names.size()) &&
                            *own.previous_names[static_cast<int>(column)])
                            of(host).guard(
                                [&] { name = TextStore().keep(own.previous_names[static_cast<int>(column)]).data; });
                    return name;
                },
            .put_off = [](TrickleHost *host, int32 milliseconds) { of(host).delay_ = milliseconds; },
            .lose =
                [](TrickleHost *host, uint32 target) {
                    if (Link &link = of(host); std::cmp_less(target, link.targets_.all.size()))
                        link.guard([&] { link.lost_tables_.push_back(link.table_of(target)); });
                },
            .reject_reference =
                [](TrickleHost *host, std::size_t record, uint32 target, const char *message) {
                    bool is_known = std::cmp_less(target, of(host).targets_.all.size());
                    of(host).reject({record, message, is_known ? of(host).table_of(target) : InvalidOid});
                }};
}

void Link::reject(Rejection rejection) {
    if (rejection.record < record_count_)
        guard([&] {
            rejection.message = endpoint_.fit_to_show(rejection.message);
            rejections_.push_back(rejection);
        });
}

const char *const *Link::labels_of(uint32 target, std::size_t column) const {
    pg::Vector<const char *> labels;
    MemoryContext context = CurrentMemoryContext;
    auto look_up = [&] {
        Oid type = InvalidOid;
        pg::attempt([&] {
            type = DatumGetObjectId(DirectFunctionCall1(
                regtypein, CStringGetDatum(targets_.all[static_cast<int>(target)].types[static_cast<int>(column)])));
        });
        type = OidIsValid(get_element_type(type)) ? get_element_type(type) : type;
        pg::Vector<FormData_pg_enum> members;
        pg::each_system_row(EnumRelationId, EnumTypIdSortOrderIndexId, Anum_pg_enum_enumtypid, type, nullptr,
                            [&](HeapTuple row) { members.push_back(pg::form_of<FormData_pg_enum>(row)); });
        for (const FormData_pg_enum &member : members)
            pg::in_context(context, [&] { labels.push_back(TextStore().keep(NameStr(member.enumlabel)).data); });
    };
    if (std::cmp_less(target, targets_.all.size()) && column < sync_.targets[target].column_count)
        IsTransactionState() ? look_up() : pg::in_transaction(look_up);
    labels.push_back(nullptr);
    return labels.begin();
}

void Link::look_around() const {
    CHECK_FOR_INTERRUPTS();
    if (is_wanted_elsewhere_ && pg::now() > entered_at_ + patience && is_wanted_elsewhere_())
        ereport(ERROR, errcode(pg::destination_failed),
                errmsg("server \"%s\": it has not answered, and other tasks are waiting for a worker", endpoint_.name));
}

int32 Link::wait(int32 socket, int32 events, int32 milliseconds) {
    int wanted = WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH |
                 (events & TRICKLE_READABLE ? WL_SOCKET_READABLE : 0) |
                 (events & TRICKLE_WRITABLE ? WL_SOCKET_WRITEABLE : 0);
    int came = 0;
    core::Microseconds deadline = pg::now() + milliseconds * core::millisecond;
    sigprocmask(SIG_SETMASK, &usual_signals_, nullptr);
    bool goes_on = guard([&] {
        look_around();
        for (core::Microseconds left = deadline - pg::now(); (left > 0 || events) && came == 0;) {
            int woken = WaitLatchOrSocket(MyLatch, wanted, events ? socket : PGINVALID_SOCKET,
                                          std::clamp<int64>(left, 0, glance) / core::millisecond + (left > 0),
                                          PG_WAIT_EXTENSION);
            ResetLatch(MyLatch);
            look_around();
            came = (woken & WL_SOCKET_READABLE ? TRICKLE_READABLE : 0) |
                   (woken & WL_SOCKET_WRITEABLE ? TRICKLE_WRITABLE : 0);
            if ((left = deadline - pg::now()) <= 0 && !(woken & WL_LATCH_SET))
                break;
        }
    });
    block_signals(nullptr);
    return goes_on ? came : TRICKLE_GIVE_UP;
}

Link *Link::make(const Endpoint &endpoint, const Request &request, const Targets &targets) {
    TextStore store;
    pg::Vector<TrickleTarget> described;
    pg::Vector<int64_t> generations;
    for (const pg::Vector<Target> *some : {&targets.all, &targets.retired})
        for (const Target &target : *some) {
            described.push_back(describe(target, store)).is_left_out = request.left_out.contains(target.table);
            generations.push_back(target.kept_from != 0 ? target.kept_from : request.generation);
        }
    auto *link = pg::make<Link>();
    link->host_ = make_host();
    link->endpoint_ = endpoint;
    link->sync_ = {.name = store.keep(request.sync).data,
                   .generation = request.generation,
                   .targets = described.begin(),
                   .target_count = described.span().size(),
                   .origin = psprintf(INT64_FORMAT " %u", pg::unix_time(PgStartTime), MyDatabaseId),
                   .format = request.format,
                   .timeout_ms = request.timeout,
                   .is_staged = request.is_staged,
                   .is_trusted = endpoint.is_trusted,
                   .may_replace = request.may_replace,
                   .may_alter = request.may_alter,
                   .database = store.keep(get_database_name(MyDatabaseId)).data,
                   .generations = generations.begin(),
                   .id = store.keep(request.id).data};
    link->targets_ = targets;
    link->on_reset_ = {[](void *argument) {
                           if (auto *own = static_cast<Link *>(argument); own->connection_)
                               own->endpoint_.module->disconnect(std::exchange(own->connection_, nullptr));
                       },
                       link};
    MemoryContextRegisterResetCallback(CurrentMemoryContext, &link->on_reset_);
    return link;
}

Oid Link::table_of(uint32 target) const {
    int index = static_cast<int>(target), present = targets_.all.size();
    return (index < present ? targets_.all[index] : targets_.retired[index - present]).table;
}

void Link::enter() {
    error_ = nullptr;
    failure_ = "it gave no reason";
    rejections_ = {};
    lost_tables_ = {};
    entered_at_ = pg::now();
    if (publishes_)
        worker::publish({static_cast<uint64>(entered_at_)});
    block_signals(&usual_signals_);
}

void Link::raise_fenced() const {
    ereport(ERROR, errcode(pg::destination_taken),
            errmsg("the checkpoint at server \"%s\" has changed meanwhile", endpoint_.name), errhint("Try again."));
}

int32 Link::leave(int32 status) {
    sigprocmask(SIG_SETMASK, &usual_signals_, nullptr);
    if (publishes_)
        worker::publish({});
    visitor_ = {};
    record_count_ = 0;
    if (error_)
        ReThrowError(error_);
    if (status == TRICKLE_FENCED)
        raise_fenced();
    if (status != TRICKLE_OK && (status != TRICKLE_REJECTED || rejections_.empty()))
        ereport(ERROR, errcode(status == TRICKLE_REFUSED ? pg::destination_refused : pg::destination_failed),
                errmsg("server \"%s\": %s", endpoint_.name, failure_),
                errhint("Check the destination, and the options of the server and the user mapping."));
    return status;
}

/// Returns the one that there was. Either argument may be null.
Bookmark::Text Link::swap_kept_checkpoint(const char *expected, const char *next) const {
    Bookmark::Text found = {};
    auto work = [&] {
        const char *name = pg::from_utf8(sync_.name);
        if (std::optional<KeptCheckpoint> kept = kept_checkpoints.find({endpoint_.server, name}))
            strlcpy(found.data(), kept->text, found.size());
        if (expected && strcmp(expected, found.data()) != 0)
            raise_fenced();
        if (next)
            kept_checkpoints.put({endpoint_.server, name, next});
    };
    IsTransactionState() ? work() : pg::in_transaction(work);
    return found;
}

bool Link::read_checkpoint(Bookmark::Text &checkpoint, bool (*is_wanted_elsewhere)()) {
    is_wanted_elsewhere_ = is_wanted_elsewhere;
    if (connection_ == nullptr)
        call([&] { return endpoint_.module->connect(&host_, &sync_, &connection_); });
    bool is_intact = true;
    checkpoint = keeps_checkpoint() ? swap_kept_checkpoint(nullptr, nullptr) : Bookmark::Text{};
    if (!keeps_checkpoint())
        call([&] { return endpoint_.module->read_checkpoint(connection_, checkpoint.data(), &is_intact); });
    is_wanted_elsewhere_ = nullptr;
    checkpoint.back() = '\0';
    return is_intact;
}

std::optional<TrickleOccupancy> Link::inspect(uint32 target) {
    // The table of a module that was built for version 1 ends before this member.
    if (endpoint_.module->version < 2 || !endpoint_.module->inspect)
        return std::nullopt;
    TrickleOccupancy found{};
    call([&] { return endpoint_.module->inspect(connection_, target, &found); });
    found.other_sync[TRICKLE_CHECKPOINT_SIZE - 1] = found.other_checkpoint[TRICKLE_CHECKPOINT_SIZE - 1] = '\0';
    return found;
}

void Link::claim(const TrickleClaim &claim) {
    if (keeps_checkpoint())
        swap_kept_checkpoint(claim.expected, claim.next);
    if (endpoint_.module->claim)
        call([&] { return endpoint_.module->claim(connection_, &claim); });
}

void Link::swap(const char *expected) {
    call([&] { return endpoint_.module->swap(connection_, expected); });
}

pg::Vector<Rejection> Link::write_with_visitor(const TrickleBatch &batch) {
    if (keeps_checkpoint())
        swap_kept_checkpoint(batch.expected, nullptr);
    record_count_ = batch.record_count;
    TrickleBatch own = fitted(batch, endpoint_.module->version);
    int32 status = call([&] { return endpoint_.module->write(connection_, &own); });
    if (own.records != batch.records)
        pfree(const_cast<TrickleRecord *>(own.records));
    if (keeps_checkpoint() && status == TRICKLE_OK && batch.next)
        swap_kept_checkpoint(batch.expected, batch.next);
    return status == TRICKLE_REJECTED ? rejections_ : pg::Vector<Rejection>();
}

} // namespace trickle::sync
