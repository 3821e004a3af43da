// The results of one live query as the worker knows them, and those that wait for a requery, first come first served.
// However many changes hit a result while it waits, it is requeried once.
#pragma once

#include "core/scheduling/schedule.hpp"
#include "live/results/requeries.hpp"
#include "live/worker/router.hpp"

namespace trickle::live {

struct Entry : Watcher {
    int64 id;

    // The queue's own.
    std::optional<Requery> due;
    pg::Vector<Hit> hits;
    int64 ticket;
    Entry *previous, *next;

    /// Invalid until its first requery.
    Oid role;
    /// Its replay may have rows that the subscriber has lost the right to.
    bool is_replay_suspect;
    /// Its routes may be for values that a subquery no longer gives, or lack some that it does.
    bool has_stale_routes;
    bool has_computed_routes;
    /// Its last full requery would have delayed other live queries.
    bool is_slow;
    core::Microseconds repair_at;
    /// These say how its last requery has failed, if it has. While it rests, changes do not queue it.
    core::Microseconds backoff;
    bool is_denied;
    bool is_resting;
};

class Queue {
  public:
    explicit Queue(MemoryContext context);

    Entry &add(int64 id);
    Entry *find(int64 id) const;
    void remove(Entry &entry);
    template <class Visit>
    void each(Visit visit) const {
        HASH_SEQ_STATUS scan;
        hash_seq_init(&scan, slots_);
        while (auto *slot = static_cast<Slot *>(hash_seq_search(&scan)))
            visit(slot->entry);
    }

    /// The first reason for a full requery is the one that counts. Requery::ByKey needs the hit.
    void enqueue(Entry &entry, Requery kind, const Hit *hit = nullptr);
    void enqueue_all(Requery reason);
    /// After a reading of the feed: gives up on requeries by key if there have been too many changes.
    void bound_changes();

    bool empty() const { return first_ == nullptr; }
    Entry &front() const { return *first_; }
    struct Task {
        Requery kind;
        pg::Vector<Hit> hits;
    };
    /// From anywhere in the queue.
    Task take(Entry &entry);
    /// Undoes that.
    void put_back(Entry &entry, Task task);

    int64 last_ticket() const { return last_ticket_; }
    bool has_served(int64 ticket) const { return empty() || first_->ticket > ticket; }

    /// At least all those since any queued result was last exact.
    RecentChanges changes;

  private:
    struct Slot {
        int64 id;
        Entry entry;
    };

    HTAB *slots_;
    Entry *first_ = nullptr;
    Entry *last_ = nullptr;
    int64 last_ticket_ = 0;
};

} // namespace trickle::live
