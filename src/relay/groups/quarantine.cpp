#include "relay/groups/quarantine.hpp"

#include "core/hash.hpp"
#include "relay/control.hpp"

namespace trickle::relay {

namespace {

constexpr const char *poison_states[] = {"PAUSING", "QUARANTINED", "DUE", "SUPERSEDED"};

const ControlTable<Poison> poisons("quarantine", [](Poison &row, pg::Columns &column) {
    column("group_id", row.group);
    column("stream_position", row.place.position);
    column("ordinal", row.place.ordinal);
    column("part", row.place.part);
    column("state", row.state, poison_states);
    column("relation", row.table);
    column("row_hash", row.row_hash);
    column("name_hash", row.name_hash);
    column("replayed_at", row.replayed_at);
});
const auto poisons_by_state = poisons.by("quarantine_by_state");

const ControlTable<PoisonRow> poison_rows("quarantine_row", [](PoisonRow &row, pg::Columns &column) {
    column("group_id", row.group);
    column("stream_position", row.place.position);
    column("ordinal", row.place.ordinal);
    column("part", row.place.part);
    column("change_id", row.change_id);
    column("operation", row.operation);
    column("error", row.error);
    column("found_at", row.found_at, TIMESTAMPTZOID);
    column("changes", row.changes, JSONBOID);
    column("cells", row.cells, TEXTARRAYOID);
    column("error_code", row.error_code);
});

} // namespace

pg::Vector<Poison> poisons_of(feed::ConsumerId group) {
    return poisons.select({group});
}

pg::Vector<Poison> poisons_named(feed::ConsumerId group, const char *change_id) {
    pg::Vector<Poison> named = poisons_of(group);
    named.keep_if([&](const Poison &poison) { return poison.name_hash == core::hash_bytes(change_id); });
    return named;
}

std::optional<Poison> find_poison(feed::ConsumerId group, RecordPlace place) {
    return poisons.find({group, place.position, place.ordinal, place.part});
}

pg::Vector<Poison> poisons_at(feed::ConsumerId group, int64 position, int64 ordinal) {
    return poisons.select({group, position, ordinal});
}

std::optional<Poison> first_poison_from(feed::ConsumerId group, int64 position) {
    return poisons.at_least({group, position});
}

pg::Vector<Poison> poisons_in(feed::ConsumerId group, Poison::State state) {
    return poisons_by_state.select({group, poison_states[static_cast<int>(state)]});
}

std::optional<Poison> first_poison_in(feed::ConsumerId group, Poison::State state) {
    return poisons_by_state.at_least({group, poison_states[static_cast<int>(state)], PG_INT64_MIN});
}

bool has_undelivered_poison(feed::ConsumerId group) {
    using enum Poison::State;
    return first_poison_in(group, Pausing) || first_poison_in(group, Quarantined) || first_poison_in(group, Due);
}

PoisonRow get_poison_row(feed::ConsumerId group, RecordPlace place) {
    std::optional<PoisonRow> found = poison_rows.find({group, place.position, place.ordinal, place.part});
    if (!found)
        ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the quarantine has changed meanwhile"));
    return found.value_or(PoisonRow{});
}

void store_poison(feed::ConsumerId group, Poison poison) {
    poison.group = group;
    poisons.put(poison);
}

void store_poison_row(feed::ConsumerId group, RecordPlace place, PoisonRow row) {
    row.group = group;
    row.place = place;
    poison_rows.put(row);
}

void copy_poison(Poison poison, feed::ConsumerId to) {
    PoisonRow row = get_poison_row(poison.group, poison.place);
    while (find_poison(to, poison.place))
        poison.place.part++;
    store_poison(to, poison);
    store_poison_row(to, poison.place, row);
}

void end_replay(feed::ConsumerId group, RecordPlace place, const char *error) {
    std::optional<Poison> poison = error ? find_poison(group, place) : std::nullopt;
    if (!poison)
        return remove_poison(group, place);
    PoisonRow row = get_poison_row(group, place);
    row.error = error;
    row.found_at = GetCurrentTimestamp();
    poison_rows.put(row);
    store_poison(group, poison->in(Poison::State::Quarantined));
}

void remove_poison(feed::ConsumerId group, RecordPlace place) {
    poisons.remove({group, place.position, place.ordinal, place.part});
    poison_rows.remove({group, place.position, place.ordinal, place.part});
}

void remove_pausing_poisons(feed::ConsumerId group) {
    while (std::optional<Poison> poison = first_poison_in(group, Poison::State::Pausing))
        remove_poison(group, poison->place);
}

void remove_poisons(feed::ConsumerId group) {
    poisons.remove({group});
    poison_rows.remove({group});
}

} // namespace trickle::relay
