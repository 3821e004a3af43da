#include "table/rollups/rollup.hpp"

#include "pg/catalog/catalog.hpp"
#include "pg/fence.hpp"

namespace trickle::table {

namespace {

const pg::Catalog<Rollup> rollups("rollup", [](Rollup &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("key", row.key);
    column("boundary", row.boundary.text);
    column("state_from", row.state_from.text);
    column("examined", row.examined);
    column("held_rows", row.held_rows);
    column("released_at", row.released_at, TIMESTAMPTZOID);
    column("late_inserts", row.late_inserts);
    column("late_deletes", row.late_deletes);
    column("inserted_from", row.inserted.from.text);
    column("inserted_to", row.inserted.to.text);
    column("deleted_from", row.deleted.from.text);
    column("deleted_to", row.deleted.to.text);
    column("doubt_from", row.doubt.from.text);
    column("doubt_to", row.doubt.to.text);
});

const pg::Catalog<Departure> departures("departure", [](Departure &row, pg::Columns &column) {
    column("stream_table", row.table);
    column("partition", row.partition);
    column("is_released", row.is_released);
    column("feeds_live_rows", row.feeds_live_rows);
});

auto dumped_cuts(Rollup &rollup) {
    return std::array{std::pair("boundary=", &rollup.boundary), std::pair("doubt_from=", &rollup.doubt.from),
                      std::pair("doubt_to=", &rollup.doubt.to)};
}

} // namespace

StoredCut StoredCut::of(const plan::Scale &scale, const plan::Cut &cut) {
    return {cut.value ? psprintf("%s %s", cut.is_past ? "<=" : "<", portable_value(*cut.value, scale.type().type))
                      : nullptr};
}

plan::Cut StoredCut::in(const plan::Scale &scale) const {
    if (text == nullptr)
        return {};
    Oid input, parameter;
    getTypeInputInfo(scale.type().type, &input, &parameter);
    return {OidInputFunctionCall(input, pstrdup(strchr(text, ' ') + 1), parameter, -1), text[1] == '='};
}

void StoredRange::add(const plan::Scale &scale, const plan::Range &other) {
    from = StoredCut::of(scale, is_empty() ? other.from : scale.least(from.in(scale), other.from));
    to = StoredCut::of(scale, scale.greatest(to.in(scale), other.to.value_or(plan::Cut{})));
}

Node *Rollup::frozen_condition() const {
    if (boundary.text == nullptr)
        return pg::bool_const(false);
    const char *value = strchr(boundary.text, ' ') + 1;
    return parse_condition(
        psprintf("(%s) %.*s%s", key, static_cast<int>(value - boundary.text), boundary.text, quote_literal_cstr(value)),
        NamedColumns::of(table));
}

std::optional<Rollup> find_rollup(Oid table, Snapshot snapshot) {
    return rollups.find({table}, snapshot);
}

Rollup get_rollup(Oid table) {
    return find_rollup(table).value_or(Rollup{table});
}

bool has_rollups() {
    return rollups.at_least({InvalidOid}).has_value();
}

void store_rollup(const Rollup &rollup) {
    rollups.put(rollup);
}

void remove_rollup(Oid table) {
    rollups.remove({table});
    departures.remove({table});
}

pg::Vector<const char *> rollup_options(Oid table, Snapshot snapshot) {
    pg::Vector<const char *> options;
    Rollup rollup = find_rollup(table, snapshot).value_or(Rollup{});
    for (auto [name, cut] : dumped_cuts(rollup))
        if (cut->text)
            options.push_back(psprintf("%s%s", name, cut->text));
    return options;
}

bool restore_rollup_option(Oid table, const char *option) {
    Rollup rollup = get_rollup(table);
    for (auto [name, cut] : dumped_cuts(rollup))
        if (std::string_view(option).starts_with(name)) {
            std::string_view text = cut->text = option + strlen(name);
            rollup.state_from = rollup.boundary;
            store_rollup(rollup);
            return text.starts_with("< ") || text.starts_with("<= ");
        }
    return false;
}

std::optional<Departure> find_departure(Oid table, Oid partition) {
    return departures.find({table, partition});
}

void store_departure(const Departure &departure) {
    // Two commands may say the same at once.
    if (departure.partition != departure.table || !find_departure(departure.table, departure.table))
        pg::attempt_on_data([&] { departures.put(departure); });
}

void forget_departures(Oid table, const Partitions &members) {
    for (const Departure &departure : departures.select({table}))
        if (std::ranges::count(members, departure.partition, &Partition::table) == 0)
            departures.remove({table, departure.partition});
}

} // namespace trickle::table
