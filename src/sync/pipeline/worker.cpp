#include "sync/pipeline/worker.hpp"

#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "pg/session/process.hpp"
#include "pg/values/json.hpp"
#include "relay/log/worker.hpp"
#include "sync/pipeline/pipeline.hpp"
#include "sync/definition/lifecycle.hpp"
#include "table/refresh/compiled.hpp"
#include "sync/pipeline/drift.hpp"
#include "sync/pipeline/swap.hpp"
#include "sync/definition/scope.hpp"
#include "sync/pipeline/tally.hpp"

namespace trickle::sync {

namespace {

extern const worker::Kind syncing;

/// Before others get a turn at the Destination lock.
constexpr core::Microseconds longest_round = core::second;
/// With nothing to write, it looks this often whether the destination still has what it had.
constexpr core::Microseconds check_period = 2 * core::second;
constexpr core::Microseconds shortest_backoff = 100 * core::millisecond, longest_backoff = 10 * core::second;

/// Only memory of its own outlasts a round.
class Worker {
  public:
    explicit Worker(feed::ConsumerId id) : id_(id) {}

    worker::Round do_round();

  private:
    struct Outlook {
        /// It is gone, or has stopped until a command summons it.
        bool is_over = false;
        bool can_run = false;
        bool is_staged = false;
        bool has_changes = false;
        bool has_replays = false;
        bool has_failed = false;
        bool lacks_tables = false;
        /// Changes with any command, and with the options of the server and the user mapping.
        uint64 revision = 0;
        /// What is left of a wait that the destination has asked for.
        core::Microseconds delay = 0;
    };

    Outlook look() const;
    void work(const Outlook &outlook);
    void note_failure(const ErrorData *error);
    void close_session();

    feed::ConsumerId id_;
    MemoryContext session_context_ = pg::make_context("trickle sync");
    Session *session_ = nullptr;
    Reseed reseed_;
    uint64 revision_ = 0;
    int failures_ = 0;
    core::Microseconds retry_at_ = 0;
    core::Microseconds check_at_ = 0;
};

Worker::Outlook Worker::look() const {
    std::optional<Generation> generation = Generation::hold(id_);
    if (!generation || !generation->can_run())
        return {.is_over = true};
    if (!worker::enabled)
        return {};
    reconcile_if_due(*generation);
    tidy_tallies(*generation);
    const relay::Standing &standing = generation->standing;
    uint64 endpoint = 0;
    pg::attempt([&] { endpoint = generation->endpoint().digest(); });
    return {.can_run = true,
            .is_staged = generation->definition.is_staged,
            .has_changes =
                generation->is_in_snapshot() || standing.position() < standing.progress.head || standing.loss(),
            .has_replays = first_poison_in(id_, Poison::State::Due).has_value(),
            .has_failed = generation->failure_count > 0,
            .lacks_tables = generation->definition.is_staged && lacks_tables(*generation),
            .revision = core::hash_bytes(core::bytes_of(generation->revision), endpoint),
            .delay = generation->retry_at == 0 ? 0 : generation->retry_at - GetCurrentTimestamp()};
}

void Worker::close_session() {
    session_ = nullptr;
    MemoryContextReset(session_context_);
}

void Worker::work(const Outlook &outlook) {
    worker::Task self(syncing, id_);
    if (outlook.lacks_tables) {
        close_session();
        reseed_ = {"more tables need a rebuild"};
    }
    // It goes on to write in the same round, or a slow destination would never get further than this in its turn.
    bool is_new = session_ == nullptr;
    if (is_new)
        session_ = Session::open(id_, reseed_, session_context_, worker::is_wanted_elsewhere);
    reseed_ = {};
    if (session_ == nullptr)
        return self.summon(), close_session();
    if (outlook.has_replays)
        replay_due(*session_);
    Pumped pumped = outlook.has_changes || is_new ? pump(*session_, pg::now() + longest_round) : Pumped::CaughtUp;
    if (pumped == Pumped::CaughtUp && (outlook.is_staged || pg::now() >= check_at_)) {
        session_->check();
        pumped = check_mapping(*session_);
        check_at_ = pg::now() + check_period;
    }
    if (pumped == Pumped::CaughtUp && outlook.is_staged)
        pumped = verify_and_swap(*session_);
    if (pumped == Pumped::RowsChanged)
        reseed_ = {"rows changed unseen, or a column, the index of a key or what a transform may use was replaced"};
    if (pumped != Pumped::CaughtUp)
        self.summon();
    if (pumped == Pumped::Stopped || pumped == Pumped::RowsChanged)
        return close_session();
    failures_ = 0;
    if (outlook.has_failed)
        pg::in_transaction([&] {
            Generation generation = session_->lock();
            generation.forget_failures();
            generation.store();
        });
}

void Worker::note_failure(const ErrorData *error) {
    core::Microseconds delay = session_ ? session_->link->delay() : 0;
    close_session();
    int code = error->sqlerrcode;
    if (code == pg::reseed_required || code == pg::feed_corrupt)
        reseed_ = {"the stream no longer has its next changes", false};
    // The next session deals with these, unless they keep coming.
    bool is_routine = pg::is_busy(error) || code == ERRCODE_T_R_SERIALIZATION_FAILURE ||
                      code == pg::destination_taken || code == pg::reseed_required;
    constexpr int routine_failures = 3, most_doublings = 10;
    retry_at_ = pg::now() + std::min(shortest_backoff << std::min(failures_++, most_doublings), longest_backoff);
    retry_at_ = std::max(retry_at_, pg::now() + delay);
    if (is_routine && failures_ <= routine_failures)
        return;
    pg::try_transaction([&] {
        std::optional<Generation> found = Generation::hold(id_);
        if (!found || !(found = found->locked())->can_run())
            return;
        relay::Group &group = found->group();
        bool is_occupied = code == pg::target_in_use;
        found->halt = is_occupied ? Halt::Occupied : Halt::None;
        found->halt_reason = !is_occupied ? nullptr
                                          : "a target is not empty or is another's; empty it, or set \"on_existing\" "
                                            "to \"replace\"";
        if (code == pg::destination_refused)
            return meet_refusal(*found, *error);
        if (!pg::is_same_text(group.error, error->message))
            ereport(WARNING, errcode(code), errmsg("%s will try again: %s", group.description(), error->message));
        group.set_error(*error);
        found->failure_count++;
        found->retry_at = delay > 0 ? GetCurrentTimestamp() + delay : 0;
        found->note_refusal(is_occupied || found->definition.is_refused);
    });
}

worker::Round Worker::do_round() {
    table::free_evicted_plans();
    Outlook outlook;
    if (pg::try_transaction([&] { outlook = look(); }))
        return worker::Round::idle();
    bool is_first_round = revision_ == 0;
    if (!outlook.can_run || std::exchange(revision_, outlook.revision) != outlook.revision) {
        close_session();
        failures_ = 0;
        retry_at_ = is_first_round ? pg::now() + outlook.delay : 0;
    }
    if (!outlook.can_run)
        return outlook.is_over ? worker::Round{} : worker::Round::idle();
    // The need for a reseed is known only to this worker, so that is begun in the same round.
    for (int left = pg::now() < retry_at_ ? 0 : 2; left > 0 && pg::try_lock_for_session(pg::Lock::Destination, id_);
         left--) {
        if (ErrorData *error = pg::catch_error([&] { work(outlook); }))
            note_failure(error);
        if (reseed_.reason == nullptr)
            break;
    }
    return failures_ > 0 ? worker::Round::after(worker::idle_period) : worker::Round::idle();
}

void survey_syncs() {
    for (const relay::Group &group : pg::hold_extension() ? relay::all_groups() : pg::Vector<relay::Group>())
        if (group.is_sync)
            worker::Task(syncing, group.id).summon();
}

const worker::Kind syncing = {.name = "sync",
                              .run = [](const worker::Run &run) { return run.state<Worker>(run.number).do_round(); },
                              .affinity = core::Affinity::Strong,
                              .survey = survey_syncs,
                              .follows = &relay::relaying};

/// None before its first snapshot.
Targets targets_of(const relay::Group &group) {
    std::optional<Generation> generation = Generation::find(group.id);
    return generation && generation->number != 0 ? generation->targets() : Targets{};
}

/// What a transform reads can change with its table, so only the option "columns" leaves any out.
bool needs_column(const relay::Group &group, const relay::Table &table, const relay::Column &column) {
    Targets targets = Definition::of(group).options.object("columns").has(table.name) ? targets_of(group) : Targets{};
    const Target *target = targets.find(table.root);
    return !target || std::ranges::any_of(target->inputs, [&](const Target::Input &input) {
        return input.number == column.number || strcmp(input.name, column.name) == 0;
    });
}

Oid key_index_of(const relay::Group &group, Oid table) {
    Targets targets = targets_of(group);
    const Target *target = targets.find(table);
    return target ? target->key_index() : InvalidOid;
}

bool keeps_every_change(const relay::Group &group) {
    std::optional<Generation> generation = Generation::find(group.id);
    return generation && generation->number != 0 && generation->is_for_log();
}

} // namespace

void install() {
    worker::add_kind(syncing);
    install_reconciling();
    install_tallies();
    relay::readers = {.forget = Generation::forget,
                      .status_of = [](const relay::Standing &standing) { return Generation::of(standing).status(); },
                      .needs_column = needs_column,
                      .key_index_of = key_index_of,
                      .keeps_every_change = keeps_every_change};
}

void summon_at_commit(feed::ConsumerId generation) {
    worker::Task(syncing, generation).summon_at_commit();
}

const char *reason_for_no_progress(feed::ConsumerId generation) {
    if (RecoveryInProgress() || !worker::enabled)
        return worker::enabled ? "this server is a standby" : "trickle.enabled is off";
    worker::Task::Status status = worker::Task(syncing, generation).status();
    if (!status.is_served)
        return "it is waiting for a worker, of which max_worker_processes leaves too few";
    auto silence =
        status.notes[0] == 0 ? 0 : (pg::now() - static_cast<core::Microseconds>(status.notes[0])) / core::second;
    return silence < 3 ? nullptr : psprintf("it has been waiting for its destination for " INT64_FORMAT " s", silence);
}

} // namespace trickle::sync
