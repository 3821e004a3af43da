// What one group gets of the entries of a run, under one shape.
#pragma once

#include "relay/groups/checkpoint.hpp"
#include "relay/delivery/decoder.hpp"
#include "relay/log/runs.hpp"

namespace trickle::relay {

struct Translation {
    bool is_wanted = true;
    /// Null unless something could not be decoded.
    const char *failure = nullptr;
    bool lacks_rows = false;
    /// It may not be for the group at all, so no policy lets it through.
    bool is_undecided = false;
};

class Translator {
  public:
    /// What it keeps goes in the current context.
    Translator(const Standing &standing, const Shape &shape, Form form, Router &router, bool is_snapshot)
        : standing_(standing), shape_(shape), form_(form), router_(router), is_snapshot_(is_snapshot) {}

    /// Raises if it does, but the stream's owner may no longer read the table.
    bool wants(Oid leaf) { return decoder_for(leaf) != nullptr; }

    /// Whether the entry is only for partitions that other readers have.
    bool is_for_others(const Entry &entry);

    /// Fills the fields from `relation` on. `xid` and `run` say where the entries are from.
    Translation translate(std::span<Entry> entries, int index, core::Xid xid, uint64 run, Change &change);

  private:
    struct Known {
        Oid leaf;
        Decoder *decoder;
    };

    Decoder *decoder_for(Oid leaf);
    Decoder *make_decoder(Oid leaf) const;
    Translation translate_truncate(std::span<Entry> entries, int index, core::Xid xid, uint64 run, Change &change);

    const Standing &standing_;
    Shape shape_;
    Form form_;
    Router &router_;
    bool is_snapshot_;
    MemoryContext context_ = CurrentMemoryContext;
    MemoryContext scratch_ = pg::make_context("trickle routing");
    /// In order of OID.
    pg::Vector<Known> known_;
};

} // namespace trickle::relay
