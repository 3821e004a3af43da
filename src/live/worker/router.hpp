// Which results a changed row can affect. The work for a row is a hash lookup for each pattern of its table, however
// many results there are.
#pragma once

#include "feed/buffers/reader.hpp"
#include "live/worker/changes.hpp"
#include "live/definition/occurrences.hpp"

extern "C" {
#include "lib/ilist.h"
}

namespace trickle::live {

/// What is routed to. It stays where it is while it has routes.
struct Watcher {
    struct Link {
        dlist_node node;
        uint64 route;
        Watcher *watcher;
    };
    std::span<Link> links;
};

class Router {
  public:
    /// Its memory is the current context's.
    Router();

    /// It has no routes yet.
    void add(Watcher &watcher, std::span<const Occurrence> occurrences);
    void remove(Watcher &watcher);

    struct Listener {
        /// For each row that has come to the table, and has hit anything.
        virtual void on_new_row(std::span<const Form_pg_attribute> columns, const Datum *values, const bool *nulls) = 0;
        virtual void on_hit(Watcher &watcher, const Pattern &pattern, const Hit &hit) = 0;

      protected:
        ~Listener() = default;
    };

    /// Routes the changes to one of the source's tables. Returns false if they cannot all be told as rows.
    bool route(const plan::Source &source, Oid table, const feed::Reader &reader, Listener &listener) const;

  private:
    MemoryContext context_ = CurrentMemoryContext;
    pg::Vector<Pattern> patterns_;
    pg::Vector<uint64> pattern_digests_;
    HTAB *routes_;
};

} // namespace trickle::live
