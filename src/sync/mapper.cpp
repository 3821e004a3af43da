#include "sync/mapper.hpp"

#include "pg/fence.hpp"
#include "pg/roles.hpp"

namespace trickle::sync {

Mapper::Mapper(const Generation &generation)
    : generation_(generation), settings_(generation.settings()), targets_(generation.targets()),
      is_for_log_(!generation.endpoint().can(TRICKLE_IDEMPOTENT_UPSERTS)) {}

bool Mapper::precedes_snapshot(const relay::Change &change) const {
    const relay::Checkpoint &checkpoint = generation_.standing.checkpoint;
    return checkpoint.later_snapshot != 0 &&
           change.number(relay::Change::position) < checkpoint.later_snapshot_position;
}

Mapper::Entry Mapper::compile(const relay::Table &table, bool takes_any_shape) {
    if (!std::exchange(is_pinned_, true))
        pin_settings(generation_.owner(), generation_.group().search_path, settings_);
    const Target *known = targets_.find(table.root);
    Mapping *mapping = nullptr;
    ErrorData *error = !known ? nullptr : pg::attempt([&] {
        pg::run_as(generation_.owner(), [&] { mapping = pg::make<Mapping>(settings_, table, is_for_log_); });
    });
    if (error && (pg::may_pass(*error) || error->sqlerrcode == ERRCODE_INSUFFICIENT_PRIVILEGE))
        ReThrowError(error);
    if (mapping == nullptr || (!takes_any_shape && !mapping->target().maps_like(*known)))
        return {table.root};
    if (!takes_any_shape && !mapping->target().has_lineage_of(*known))
        return {table.root, News::RowsChanged};
    return {table.root, News::Nothing, mapping, targets_.index_of(known)};
}

Mapper::Entry Mapper::of(const relay::Table &table, int64 era, bool takes_any_shape) {
    if (std::pair now{era, takes_any_shape}; std::exchange(era_, now) != now) {
        entries_ = {};
        MemoryContextReset(context_);
    }
    if (const Entry *found = std::ranges::find(entries_, table.root, &Entry::table); found != entries_.end())
        return *found;
    return pg::in_context(context_, [&] { return entries_.push_back(compile(table, takes_any_shape)); });
}

Mapper::News Mapper::judge(const relay::Change &marker) {
    if (precedes_snapshot(marker))
        return News::Nothing;
    std::string_view name = pg::payload(marker.get(relay::Change::relation));
    relay::Shape shape = relay::era_at(generation_.group().stream, marker.number(relay::Change::position)).shape;
    News news =
        relay::Options(marker.get(relay::Change::new_row)).flag("rows_changed") ? News::RowsChanged : News::Nothing;
    for (const relay::Table &table : shape.tables)
        if (table.name == name)
            news = std::max(news, !table.is_gone              ? compile(table, false).news
                                  : targets_.find(table.root) ? News::MappingChanged
                                                              : News::Nothing);
    return news;
}

} // namespace trickle::sync
