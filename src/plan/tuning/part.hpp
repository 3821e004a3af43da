// Taking some inputs out of a block, to put a stage in their place.
#pragma once

#include "plan/circuit.hpp"

namespace trickle::plan {

/// The `varno` of each input that the expression reads.
Bitmapset *inputs_read(const void *expression);

/// The inputs that conditions tie to this one, at any distance, by way of only those in `among`.
Bitmapset *connected_inputs(const Block &block, int varno, const Bitmapset *among);

class Part {
  public:
    /// `members` are `varno`s. Those that need an input outside them are left out.
    Part(const Block &whole, const Bitmapset *members);

    const Bitmapset *members() const { return members_; }
    bool touches(const void *expression) const { return bms_overlap(inputs_read(expression), members_); }
    /// Whether it reads the part, and nothing else.
    bool covers(const void *expression) const;

    /// The part's own join, with all that the whole block's conditions say of it. `outputs` are expressions of the
    /// whole.
    Block select(List *outputs = NIL) const;
    /// The whole block without the conditions that the part covers.
    Block rest() const;
    /// What a stage's column, counted from 0, is called in the argument of joined().
    Node *column(pg::ColumnType type, int index) const { return type.var(whole_.inputs.size() + 1, index + 1); }
    /// Puts the stage in the place of the part. `rest` must read the part only through column().
    Block joined(const Block &rest, const Stage *stage) const;

  private:
    Block whole_;
    Bitmapset *members_;
};

} // namespace trickle::plan
