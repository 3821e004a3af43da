// A worker's hold on its destination, from a connection to the next failure or command.
#pragma once

#include "relay/control.hpp"
#include "sync/pipeline/batch.hpp"

namespace trickle::sync {

struct Session {
    feed::ConsumerId id;
    int64 revision;
    uint64 endpoint_digest;
    Link *link;
    /// What the destination has.
    Bookmark bookmark = {};
    /// Of the latest batch, whether or not that moved the checkpoint.
    int64 version = 0;

    /// Connects, and brings the generation in line with the destination's checkpoint: on, back, or to a new snapshot,
    /// which `wanted` also asks for. Null if the generation has instead stopped, or become the live one.
    /// Raises SQLSTATE TK055 if a target is another's. It lives in `context`, and disconnects when that goes.
    static Session *open(feed::ConsumerId id, Reseed wanted, MemoryContext context, bool (*is_wanted_elsewhere)());

    /// The generation as it is now. These raise SQLSTATE 40001 if a command has changed it.
    Generation load() const;
    Generation lock() const;

    /// Writes the records, and with `end` moves the checkpoint there. Returns those that kept it from doing so.
    template <class Work>
    pg::Vector<Rejection> write(std::span<const TrickleRecord> records, std::optional<Bookmark> end, bool is_repair,
                                Work meanwhile) {
        Bookmark::Text expected = bookmark.text(), next;
        version = pg::next_token(std::max(version, bookmark.version));
        if (end)
            next = (end->version = version, end->text());
        pg::Vector<Rejection> rejections = link->write({records.data(), records.size(), expected.data(),
                                                        end ? next.data() : nullptr, bookmark.seed, version, is_repair},
                                                       meanwhile);
        if (end && rejections.empty())
            bookmark = *end;
        return rejections;
    }

    /// Has the destination put the staged rows in place of the live ones. Raises SQLSTATE TK055 if those are another's.
    void swap_in();

    /// Raises TK052 if the destination no longer has what this has written.
    void check() const;
};

} // namespace trickle::sync
