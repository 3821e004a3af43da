// What DDL has done to a stream's tables between two rounds of the relay.
#pragma once

#include "core/changes/envelope.hpp"
#include "feed/buffers/buffer.hpp"
#include "relay/schemas/shape.hpp"

namespace trickle::relay {

/// A mark that DDL has left in a leaf's buffer.
struct Sighting {
    Oid leaf;
    feed::Mark mark;
    core::Xid xid;
    XLogRecPtr commit_lsn;
    TimestampTz time;
};

/// What a table was like when a command had altered it. By the time that the relay looks, it may have been altered
/// again.
struct Alteration {
    core::Xid xid;
    Table table;
};

/// For the stream's tables that are among these, as this transaction has left them. It has given other values
/// to the columns with these names, and to those that it has named before.
void record_alterations(const Stream &stream, const pg::Vector<Oid> &relations,
                        const std::optional<pg::Vector<std::string_view>> &refilled = {});

/// Removes those of the transactions that the frontier sees, and returns them.
pg::Vector<Alteration> take_alterations(Oid stream, const core::Frontier &frontier);

class Transition {
  public:
    /// With `was_denied`, the owner has been unable to read some table since the last round.
    Transition(const Shape &before, const Shape &after, std::span<const Sighting> marks,
               std::span<const Alteration> alterations, bool was_denied);

    /// Whether the stream needs a new shape.
    bool is_change() const { return is_change_; }
    /// It applies to the transactions with this commit LSN or a later one.
    XLogRecPtr begins_at() const { return begins_at_; }
    /// The later shape, with what is gone from the earlier.
    const Shape &shape() const { return shape_; }
    /// The latest DDL that is known to have had a part in it. Its xid is zero if there is none.
    core::TransactionHead cause() const;
    /// The transactions of all such DDL.
    pg::Vector<core::Xid> causes() const;

    /// Whether the leaf was in the stream when this transaction committed.
    bool includes(Oid leaf, const core::TransactionHead &transaction) const;

  private:
    /// For a leaf that came or went.
    struct Stay {
        Oid leaf;
        XLogRecPtr from = InvalidXLogRecPtr;
        XLogRecPtr through = PG_UINT64_MAX;
        core::Xid last_xid = 0;
    };

    bool has_mark(Oid leaf, feed::Mark mark) const;
    void compare(const Table &before, Table &after, std::span<const Alteration> alterations);
    void note_arrival(Oid leaf);
    void note_departure(Oid leaf, bool is_denied);

    pg::Vector<Sighting> marks_;
    Shape shape_;
    bool is_change_;
    XLogRecPtr begins_at_ = InvalidXLogRecPtr;
    pg::Vector<Stay> stays_;
};

/// In order, and only those that are changes. There is one for each transaction that has left marks, unless a table or
/// a partition has come or gone: then there is one for them all.
pg::Vector<Transition> transitions_between(const Shape &before, const Shape &after, std::span<const Sighting> marks,
                                           std::span<const Alteration> alterations, bool was_denied);

} // namespace trickle::relay
