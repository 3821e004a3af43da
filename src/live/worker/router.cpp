#include "live/worker/router.hpp"

#include "core/hash.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/fence.hpp"
#include "plan/dependencies/relations.hpp"

namespace trickle::live {

namespace {

struct Route {
    uint64 route;
    dlist_head links;
    /// Only while a table's changes are being routed: what they have done here, and where the next such route is.
    Hit hit;
    const Pattern *pattern;
    Route *next_hit;
};

HTAB *make_routes() {
    HASHCTL shape = {};
    shape.keysize = sizeof(uint64);
    shape.entrysize = sizeof(Route);
    shape.hcxt = CurrentMemoryContext;
    return hash_create("trickle live routes", 16, &shape, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

/// One pattern's view of the rows of one table.
class Prefilter {
  public:
    Prefilter(const Pattern &pattern, const plan::Source &source, std::span<const Form_pg_attribute> columns)
        : pattern(&pattern), seed_(pattern.digest()), columns_(columns) {
        for (int column : pg::members(pattern.columns)) {
            int position = positions_.push_back(bms_member_index(source.columns, column));
            if (bms_is_member(column, pattern.pinned))
                pins_.push_back(
                    {position,
                     &lookup_type_cache(columns[position]->atttypid, TYPECACHE_HASH_PROC_FINFO)->hash_proc_finfo});
        }
    }

    struct Sighting {
        /// Of the columns that the pattern reads.
        uint64 image;
        /// Empty if a pinned column is null.
        std::optional<uint64> route;
    };

    Sighting sight(const Datum *values, const bool *nulls) const {
        core::Digest image;
        for (int i : positions_) {
            Datum scratch;
            image.add(nulls[i]);
            image.add(nulls[i] ? "" : pg::image(values[i], columns_[i]->attlen, columns_[i]->attbyval, scratch));
        }
        uint64 route = seed_;
        for (const auto &[position, function] : pins_) {
            if (nulls[position])
                return {image.value(), std::nullopt};
            route = core::hash_bytes(core::bytes_of(hash_pinned(function, values[position])), route);
        }
        return {image.value(), route};
    }

    const Pattern *pattern;
    /// An old row, until the next one shows whether anything that the pattern reads has changed.
    std::optional<Sighting> held;

  private:
    struct Pin {
        int position;
        FmgrInfo *function;
    };

    uint64 seed_;
    std::span<const Form_pg_attribute> columns_;
    pg::Vector<int> positions_;
    pg::Vector<Pin> pins_;
};

struct Pass {
    HTAB *routes;
    Router::Listener &listener;
    pg::Vector<Form_pg_attribute> columns = {};
    pg::Vector<Prefilter> prefilters = {};
    Route *first_hit = nullptr;

    /// Returns whether anything is on that route.
    bool hit(const Prefilter &prefilter, const Prefilter::Sighting &row, bool is_new, bool is_deletion) {
        auto *found = row.route ? static_cast<Route *>(hash_search(routes, &*row.route, HASH_FIND, nullptr)) : nullptr;
        if (found == nullptr)
            return false;
        if (!std::exchange(found->pattern, prefilter.pattern))
            found->next_hit = std::exchange(first_hit, found);
        (is_new ? found->hit.has_new_row : found->hit.has_old_row) = true;
        found->hit.has_deletion |= is_deletion;
        return true;
    }

    void take(const Datum *values, const bool *nulls, bool is_new) {
        bool has_hit = false;
        for (Prefilter &prefilter : prefilters) {
            Prefilter::Sighting row = prefilter.sight(values, nulls);
            std::optional<Prefilter::Sighting> old =
                std::exchange(prefilter.held, is_new ? std::nullopt : std::optional(row));
            if (old && is_new && old->image == row.image)
                continue;
            if (old)
                hit(prefilter, *old, false, !is_new);
            has_hit |= is_new && hit(prefilter, row, true, false);
        }
        if (has_hit)
            listener.on_new_row(columns.span(), values, nulls);
    }

    void finish() {
        for (const Prefilter &prefilter : prefilters)
            if (prefilter.held)
                hit(prefilter, *prefilter.held, false, true);
        for (Route *route = first_hit; route; route = route->next_hit) {
            const Pattern &pattern = *std::exchange(route->pattern, nullptr);
            Hit hit = std::exchange(route->hit, {route->route});
            for (dlist_node *link = route->links.head.next; link != &route->links.head; link = link->next)
                listener.on_hit(*reinterpret_cast<Watcher::Link *>(link)->watcher, pattern, hit);
        }
    }
};

} // namespace

Router::Router() : routes_(make_routes()) {}

void Router::add(Watcher &watcher, std::span<const Occurrence> occurrences) {
    pg::Vector<uint64> routes;
    for (const Occurrence &occurrence : occurrences) {
        routes.intern(occurrence.route);
        pg::in_context(context_, [&] {
            if (pattern_digests_.intern(occurrence.pattern.digest()) < patterns_.size())
                return;
            Pattern &kept = patterns_.push_back(occurrence.pattern);
            kept.columns = bms_copy(kept.columns);
            kept.pinned = bms_copy(kept.pinned);
        });
    }
    watcher.links = {pg::in_context(context_, [&] { return pg::make_array<Watcher::Link>(routes.size()); }),
                     routes.span().size()};
    for (int i = 0; i < routes.size(); i++) {
        bool exists;
        auto *route = static_cast<Route *>(hash_search(routes_, &routes[i], HASH_ENTER, &exists));
        if (!exists)
            *route = {.route = routes[i], .hit = {routes[i]}};
        watcher.links[i] = {{}, routes[i], &watcher};
        dlist_push_tail(&route->links, &watcher.links[i].node);
    }
}

void Router::remove(Watcher &watcher) {
    for (Watcher::Link &link : watcher.links) {
        dlist_delete(&link.node);
        if (dlist_is_empty(&static_cast<Route *>(hash_search(routes_, &link.route, HASH_FIND, nullptr))->links))
            hash_search(routes_, &link.route, HASH_REMOVE, nullptr);
    }
    if (Watcher::Link *links = std::exchange(watcher.links, {}).data())
        pfree(links);
}

bool Router::route(const plan::Source &source, Oid table, const feed::Reader &reader, Listener &listener) const {
    std::optional<pg::Vector<int>> numbers = plan::columns_in(source, table);
    if (!numbers)
        return false;
    Pass pass{routes_, listener};
    for (Form_pg_attribute column : pg::live_columns(table))
        if (numbers->contains(column->attnum))
            pass.columns.push_back(column);
    std::ranges::sort(pass.columns, {}, [&](Form_pg_attribute column) { return numbers->index_of(column->attnum); });
    for (const Pattern &pattern : patterns_)
        if (pattern.table == source.table && pattern.with_children == source.with_children &&
            bms_is_subset(pattern.columns, source.columns))
            pass.prefilters.push_back(Prefilter(pattern, source, pass.columns.span()));
    if (pass.prefilters.empty())
        return true;
    auto take = [](void *own, const Datum *values, const bool *nulls, int weight) {
        static_cast<Pass *>(own)->take(values, nulls, weight > 0);
    };
    // Whatever happens, the routes must be left with no hit.
    const char *problem = nullptr;
    ErrorData *error = pg::peek([&] { problem = reader.read(pass.columns.span(), take, &pass); });
    pass.finish();
    return !problem && !error;
}

} // namespace trickle::live
