#include "relay/quarantine.hpp"

#include "relay/control.hpp"

namespace trickle::relay {

namespace {

constexpr pg::Catalog parts = control("quarantine");
constexpr pg::Catalog replays = control("replay");

enum PartColumn { position_column = 3, error_column = 4, changes_column = 6 };

std::optional<pg::Row> find_part(const Group &group, const char *change_id, int64 part) {
    return parts.find({group.id, CStringGetTextDatum(change_id), Int64GetDatum(part)});
}

} // namespace

void quarantine_part(const Group &group, int64 part, Datum changes) {
    Datum id = CStringGetTextDatum(group.poison_change);
    parts.put({group.id, id, Int64GetDatum(part)},
              {group.id, id, Int64GetDatum(part), Int64GetDatum(group.poison_position),
               CStringGetTextDatum(group.error), TimestampTzGetDatum(GetCurrentTimestamp()), changes});
}

pg::NullableValue find_quarantined_part(const Group &group, const char *change_id, int64 part) {
    std::optional<pg::Row> row = find_part(group, change_id, part);
    return row ? pg::NullableValue((*row)[changes_column]) : std::nullopt;
}

bool request_replay(const Group &group, const char *change_id) {
    std::optional<pg::Row> row = find_part(group, change_id, 1);
    if (row)
        replays.put({group.id, (*row)[position_column]},
                    {group.id, (*row)[position_column], CStringGetTextDatum(change_id)});
    return row.has_value();
}

const char *next_replay(const Group &group) {
    std::optional<pg::Row> row = replays.nearest({group.id, Int64GetDatum(0)});
    return row ? row->string(2) : nullptr;
}

void end_replay(const Group &group, const char *change_id, const char *error) {
    std::optional<pg::Row> row = find_part(group, change_id, 1);
    if (!row)
        return replays.remove({group.id});
    replays.remove({group.id, (*row)[position_column]});
    if (error == nullptr)
        return parts.remove({group.id, CStringGetTextDatum(change_id)});
    row->set(error_column, CStringGetTextDatum(error));
    parts.update(*row);
}

} // namespace trickle::relay
