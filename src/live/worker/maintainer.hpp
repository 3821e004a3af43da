// The worker's part for one live query: it reads the feed, queues the results that the changes can affect, and
// requeries them in turn. It holds no rows, and nothing that a new maintainer could not do without: that one starts by
// requerying every result.
#pragma once

#include "live/worker/capture.hpp"
#include "live/worker/queue.hpp"
#include "live/results/result.hpp"

namespace trickle::live {

class Maintainer final : Router::Listener {
  public:
    /// It lives in a context of its own. `is_slow` says which task it is of.
    static Maintainer *create(const char *name, bool is_slow);
    void destroy() const { MemoryContextDelete(context_); }

    const char *name() const { return name_; }
    /// Whether its results have to be requeried with no change to ask for it.
    bool is_polled() const { return plan_ && (plan_->footprint.polled_for || plan_->definition.repair_interval); }
    /// Whether a turn is worth a transaction now.
    bool is_due();
    /// Whether its turn is likely to neither fail nor set up capture, and so can share a transaction with others.
    bool is_settled() const { return captured_ && routed_ != 0; }
    /// Its live query is gone, or has gone to another task.
    bool is_over() const { return is_over_; }

    // A turn is these three, in one transaction. If that fails, the maintainer must be destroyed.

    /// Takes the locks. Returns false if there is no more to do in this transaction.
    bool begin_turn();
    /// Under the active snapshot, which is later than that.
    void take_turn();
    void end_turn();
    /// Once that has committed. Returns whether it stored anything that a subscriber waits for.
    bool announce();
    bool has_work_left() const;

  private:
    /// The query as the catalogs have it, in memory of its own.
    struct Plan {
        MemoryContext context;
        Definition definition;
        Footprint footprint;
        pg::Vector<Oid> found_tables;
        uint64 access;
        uint64 layout;
        uint64 catalog_changes;
    };
    enum class Outcome { Same, News, Unwanted, Blocked, CutShort };

    static constexpr core::Microseconds poll_period = core::second;

    Maintainer(const char *name, bool is_slow);
    uint32 signals() const;
    void replace(Datum &frontier, const core::Frontier &value) const;

    bool prepare(State &state);
    /// That the plan does not have yet.
    bool has_found_tables(const State &state) const { return plan_->found_tables.size() != state.found_tables.size(); }
    void lose_track();
    bool recapture(State &state);

    void read_notices();
    void drop_result(int64 id);
    void read_changes(const State &state, const core::Frontier &to);
    bool route_changes(const core::Frontier &from, const core::Frontier &to);
    void on_new_row(std::span<const Form_pg_attribute> columns, const Datum *values, const bool *nulls) override;
    void on_hit(Watcher &watcher, const Pattern &pattern, const Hit &hit) override;
    void acknowledge(State &state);

    void add_news(int64 result);

    // In maintainer_requeries.cpp.
    void repair_some(State &state);
    void requery(Entry &entry, State &state);
    Outcome bring_up_to_date(Entry &entry, RequeryCounts &counts, pg::Vector<Oid> &found_tables);
    void add_routes(Entry &entry, const Bound &bound, const Scope &scope);
    bool belongs_elsewhere() const;
    void schedule_repair(Entry &entry, const ErrorData *error);

    MemoryContext context_ = CurrentMemoryContext;
    const char *name_;
    bool is_slow_;
    bool is_over_ = false;
    /// Of the turn at hand.
    State state_ = {};
    RequeryCounts counts_before_;
    core::Frontier frontier_;
    /// How many requeries in a row have been cut short, and when one was last slow.
    int overruns_ = 0;
    core::Microseconds slow_at_ = pg::now();
    Plan *plan_ = nullptr;
    Router router_;
    Queue queue_;
    pg::Vector<int64> news_;

    /// The fingerprint of the capture. While there is none, the results are polled.
    std::optional<uint64> captured_;
    core::Microseconds recapture_at_ = 0;

    /// How far the feed has been routed, as an encoded frontier. Zero to start afresh.
    Datum routed_ = 0;
    const plan::Source *source_being_read_ = nullptr;
    Requery kind_for_hits_ = Requery::Change;

    /// The cursor moves to an earlier `routed_` once all that was queued by then has been stored.
    bool has_unacknowledged_ = false;
    Datum to_acknowledge_ = 0;
    /// Whether all that was queued by then was for the present plan, with its capture in place.
    bool will_settle_ = false;
    std::optional<int64> awaited_ticket_;

    /// Its last turn came to nothing, as for a lock.
    bool is_stalled_ = false;
    uint32 signals_seen_ = 0;
    core::Microseconds look_at_ = 0;
    core::Microseconds repair_at_ = 0;
};

} // namespace trickle::live
