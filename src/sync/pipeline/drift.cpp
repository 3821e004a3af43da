#include "sync/pipeline/drift.hpp"

#include "pg/fence.hpp"
#include "relay/insertions/insertions.hpp"
#include "sync/pipeline/reconcile.hpp"
#include "worker/task.hpp"

namespace trickle::sync {

namespace {

/// After a failure, if the period is longer.
constexpr int longest_retry = 600'000;
constexpr const char *put_off = "a scheduled reconciling was put off, for a reason that is in the server's log";

bool is_due(const Generation &generation) {
    int period = generation.settings().reconcile_every;
    auto has_passed = [](TimestampTz since, int time) {
        return since == 0 || TimestampDifferenceExceeds(since, GetCurrentTimestamp(), time);
    };
    return period > 0 && has_passed(generation.reconciled_at, period) &&
           has_passed(generation.warned_at, std::min(period, longest_retry)) && !generation.definition.is_staged &&
           generation.failure_count == 0 && generation.stale_tables.empty() && !generation.awaits_snapshot() &&
           !relay::has_insertions(generation.group().stream, generation.id());
}

/// Returns whether there was one.
bool compare_next_piece(feed::ConsumerId id) {
    std::optional<Generation> found = Generation::hold(id);
    if (!found || !found->can_run() || !is_due(*found))
        return false;
    Targets targets = found->targets();
    int index = static_cast<int>(std::min<int64>(found->compared_tables, targets.all.size() - 1));
    TableProgress progress = found->progress;
    bool ends_table = compare_piece(*found, targets.all[index], progress);

    Generation generation = found->locked();
    if (generation.number != found->number || generation.reconciled_at != found->reconciled_at ||
        generation.seed() != found->seed() || generation.revision != found->revision)
        return false;
    if (pg::is_same_text(generation.warning, put_off)) {
        generation.warning = nullptr;
        generation.warned_at = 0;
    }
    generation.progress = ends_table ? TableProgress{} : progress;
    generation.differences_so_far += ends_table ? progress.differences : 0;
    if (ends_table && ++generation.compared_tables >= targets.all.size())
        generation.note_differences(generation.differences_so_far);
    generation.store();
    return true;
}

worker::Round do_reconciling(const worker::Run &run) {
    bool goes_on = false;
    ErrorData *error = pg::try_transaction([&] { goes_on = worker::enabled && compare_next_piece(run.number); });
    if (error)
        pg::try_transaction([&] {
            if (std::optional<Generation> found = Generation::hold(run.number)) {
                Generation generation = found->locked();
                ereport(WARNING, errcode(error->sqlerrcode),
                        errmsg("%s will be reconciled later: %s", generation.group().description(), error->message));
                generation.warning = put_off;
                generation.warned_at = GetCurrentTimestamp();
                generation.store();
            }
        });
    return goes_on ? worker::Round::after(0) : worker::Round{};
}

const worker::Kind reconciling = {.name = "reconcile", .run = do_reconciling};

} // namespace

void install_reconciling() {
    worker::add_kind(reconciling);
}

void reconcile_if_due(const Generation &generation) {
    if (is_due(generation))
        worker::Task(reconciling, generation.id()).summon();
}

} // namespace trickle::sync
