// Delivers changes to a reader. It holds one back, because `is_last` is known only when the next arrives.
#pragma once

#include "relay/delivery/change.hpp"

namespace trickle::relay {

struct Sink {
    /// Returns whether it wants more. The change is gone afterwards.
    bool (*take)(void *argument, const Change &change);
    void *argument;
    Form form;

    template <class Take>
    static Sink of(Take &take, Form form = Form::Json) {
        return {[](void *argument, const Change &change) { return (*static_cast<Take *>(argument))(change); }, &take,
                form};
    }
};

class ChangeWriter {
  public:
    ChangeWriter(Sink sink, Place start) : sink_(sink), place_(start) {}

    /// `build(change)` completes a copy of `model`, and returns whether it is one to deliver.
    template <class Build>
    void offer(const Change &model, int64 ordinal, Build build) {
        Change change = model;
        change[Change::ordinal] = Int64GetDatum(ordinal);
        if (pg::in_context(building_, [&] { return build(change); })) {
            release(false);
            held_ = change;
            std::swap(building_, holding_);
        }
        MemoryContextReset(building_);
    }

    /// Nothing more of this position is to come.
    void end_transaction(int64 position);
    /// The rest of the transaction cannot be delivered.
    void break_off() { release(false); }

    bool is_full() const { return is_full_; }
    Place place() const { return place_; }
    int64 rows() const { return rows_; }
    /// Of the last row that the sink got.
    int64 last_position() const { return last_position_; }

  private:
    void release(bool is_last);

    Sink sink_;
    Place place_;
    MemoryContext building_ = pg::make_context("trickle change");
    MemoryContext holding_ = pg::make_context("trickle change");
    std::optional<Change> held_;
    bool is_full_ = false;
    int64 rows_ = 0;
    int64 last_position_ = 0;
};

} // namespace trickle::relay
