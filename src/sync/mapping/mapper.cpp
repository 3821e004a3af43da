#include "sync/mapping/mapper.hpp"

#include "pg/fence.hpp"
#include "pg/session/roles.hpp"

namespace trickle::sync {

Mapper::Mapper(const Generation &generation)
    : generation_(generation), settings_(generation.settings()), targets_(generation.targets()),
      capabilities_(generation.endpoint().module->capabilities),
      has_transform_(settings_.options.has("transform") ||
                     std::ranges::any_of(targets_.retired,
                                         [](const Target &target) { return target.options.has("transform"); })) {}

bool Mapper::passes_over(const relay::Change &change) const {
    Oid table = change.table ? change.table->root : InvalidOid;
    return is_left_out(table) || (change.table && precedes_snapshot(change) && !targets_.find(table) &&
                                  std::ranges::count(targets_.retired, table, &Target::table) == 0);
}

Mapping *Mapper::map(const Settings &settings, const relay::Table &table) {
    if (!std::exchange(is_pinned_, true))
        pin_settings(generation_.owner(), generation_.group().search_path, has_transform_);
    Mapping *mapping = nullptr;
    ErrorData *error = pg::attempt(
        [&] { pg::run_as(generation_.owner(), [&] { mapping = pg::make<Mapping>(settings, table, is_for_log()); }); });
    if (error && (pg::may_pass(*error) || error->sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE))
        ReThrowError(error);
    return mapping;
}

Mapper::Entry Mapper::compile(const relay::Table &table) {
    const Target *known = targets_.find(table.root);
    Mapping *mapping = known ? map(settings_, table) : nullptr;
    if (mapping == nullptr || !mapping->target().maps_like(*known))
        return {table.root};
    Target made = mapping->target();
    // The index is the catalog's, and a new type makes a new one. That is judged when its marker comes.
    if (std::ranges::any_of(mapping->key(), [&](int column) {
            return get_atttype(table.root, table.columns[column].number) != table.columns[column].type;
        })) {
        // Rows may have shared such a key meanwhile, and deleting one would take the other from the destination.
        if (settings_.options.object("key").has(table.name))
            return {table.root};
        made.unique_index = known->unique_index;
    }
    if (!made.has_lineage_of(*known))
        return {table.root, News::RowsChanged};
    return {table.root, News::Nothing, mapping, targets_.index_of(known)};
}

/// A snapshot follows, so any shape will do. It takes the latest options that suit that shape.
Mapper::Entry Mapper::compile_for_backlog(relay::Table table) {
    uint32 index = 0;
    for (const pg::Vector<Target> *some : {&targets_.all, &targets_.retired})
        for (const Target &target : *some) {
            // The options know the table by this name.
            table.name = target.source;
            Mapping *mapping = target.table != table.root
                                   ? nullptr
                                   : map(some == &targets_.all ? settings_ : Settings(target.options), table);
            if (mapping)
                return {table.root, News::Nothing, mapping, index};
            index++;
        }
    return {table.root};
}

Mapper::Entry Mapper::of(const relay::Table &table, int64 version, bool is_of_backlog) {
    if (std::pair now{version, is_of_backlog}; std::exchange(version_, now) != now) {
        entries_ = {};
        MemoryContextReset(context_);
    }
    if (const Entry *found = std::ranges::find(entries_, table.root, &Entry::table); found != entries_.end())
        return *found;
    return pg::in_context(context_, [&] {
        return entries_.push_back(is_of_backlog && !is_kept_by_log(table.root) ? compile_for_backlog(table)
                                                                               : compile(table));
    });
}

Mapper::News Mapper::judge(const relay::Change &marker) {
    int64 position = marker.number(relay::Change::position);
    if (!marker.table && position <= targets_.evolved_through)
        return News::Nothing;
    std::string_view name = pg::payload(marker.get(relay::Change::relation));
    bool has_other_rows = pg::Options(marker.get(relay::Change::new_row)).flag("rows_changed");
    News news = News::Nothing;
    for (const relay::Table &table : relay::schema_version_at(generation_.group().stream, position).shape.tables) {
        if (table.name != name || is_left_out(table.root) || (precedes_snapshot(marker) && !is_kept_by_log(table.root)))
            continue;
        if (table.is_gone && targets_.find(table.root))
            return News::MappingChanged;
        if (!table.is_gone)
            news = std::max({news, compile(table).news, has_other_rows ? News::RowsChanged : News::Nothing});
    }
    return news;
}

} // namespace trickle::sync
