#include "sync/definition/evolution.hpp"

#include "pg/fence.hpp"
#include "pg/session/locks.hpp"
#include "relay/insertions/insertions.hpp"
#include "sync/definition/seeding.hpp"
#include "sync/pipeline/worker.hpp"
#include "sync/pipeline/tally.hpp"

namespace trickle::sync {

namespace {

/// From least to most.
enum class Extent { None, Unnoticed, Additive, Other };

struct Evolution {
    Extent extent = Extent::None;
    /// The destination's rows are not what the new mapping makes of the table's.
    bool needs_rows = false;
};

/// The precision and the scale in the name of a numeric column's type. One without them takes any.
std::pair<long, long> digits_of(const relay::Column &column) {
    std::pair<long, long> digits(PG_INT16_MAX, PG_INT16_MAX / 2);
    if (const char *modifiers = strchr(column.type_name, '(')) {
        char *comma = nullptr;
        digits.first = strtol(modifiers + 1, &comma, 10);
        digits.second = strtol(comma + 1, nullptr, 10);
    }
    return digits;
}

/// Whether the column has been widened so that its values may print in another way.
bool has_more_decimals(const relay::Column &was, const relay::Column &column) {
    if (was.type != NUMERICOID || column.type != NUMERICOID)
        return was.type == FLOAT4OID && column.type == FLOAT8OID;
    auto [old_precision, old_scale] = digits_of(was);
    auto [precision, scale] = digits_of(column);
    return scale > old_scale && precision - scale >= old_precision - old_scale;
}

/// To a destination that goes by precision and scale.
bool has_other_form(const relay::Column &was, const relay::Column &column) {
    if (was.type == NUMERICOID && column.type == NUMERICOID)
        return digits_of(was).second != digits_of(column).second;
    return strcmp(was.type_name, column.type_name) != 0 && column.plain_type() != TEXTOID && !column.is_only_widened;
}

/// The options, with the names that the columns in them have in this shape.
pg::Options with_new_names(pg::Options options, const Targets &targets, const relay::Shape &shape) {
    auto with = [](const pg::Options &object, const char *key, pg::Json value) {
        return object.merged_with(pg::Options(pg::Json::object({{key, value}}).jsonb()));
    };
    for (const Target &target : targets.all)
        for (const char *option : {"key", "columns"}) {
            const relay::Table *table = shape.find(target.table);
            pg::Vector<const char *> names = options.object(option).strings(target.source);
            if (!table || names.empty())
                continue;
            for (const char *&name : names)
                if (const Target::Input *input =
                        std::ranges::find(target.inputs, std::string_view(name), &Target::Input::name);
                    input != target.inputs.end() && !table->find_column(name) && table->find_column(input->number))
                    name = table->find_column(input->number)->name;
            options =
                with(options, option, with(options.object(option), target.source, pg::string_array(names)).json());
        }
    return options;
}

/// It notes renamed columns in the new target.
Evolution compare(const Target &old, const relay::Table &before, Target &target, const relay::Table &table,
                  const Generation &generation) {
    auto key_of = [](const Target &own) {
        pg::Vector<int> numbers;
        for (int column : own.key)
            numbers.push_back(own.inputs[column].number);
        return numbers;
    };
    auto has_other_values = [&](const Target::Input &input) {
        return table.find_column(input.number)->has_other_values;
    };
    if (table.has_other_rows && !table.has_only_other_values)
        return {Extent::Other};
    if (target.maps_like(old) && target.has_lineage_of(old) && std::ranges::none_of(target.inputs, has_other_values))
        return {};
    // Without a transform, each column is one of the inputs.
    if (generation.definition.options.object("transform").has(table.name) || strcmp(old.name, target.name) != 0 ||
        old.is_keyed != target.is_keyed || !std::ranges::equal(key_of(old), key_of(target)))
        return {Extent::Other};
    for (const Target::Input &input : old.inputs)
        if (std::ranges::count(target.inputs, input.number, &Target::Input::number) == 0)
            return {Extent::Other};

    Evolution evolution = {Extent::Unnoticed};
    bool goes_by_types = generation.endpoint().can(TRICKLE_TYPED_VALUES);
    for (const Target::Input &input : target.inputs) {
        const relay::Column &column = *table.find_column(input.number), *was = before.find_column(input.number);
        bool is_new = !was || std::ranges::count(old.inputs, input.number, &Target::Input::number) == 0;
        bool is_renamed = !is_new && strcmp(was->name, column.name) != 0;
        bool is_key = key_of(target).contains(input.number);
        bool is_widened = column.is_only_widened ||
                          (!is_new && !is_key && has_more_decimals(*was, column) && column.has_other_values);
        bool is_reformed = !is_new && goes_by_types && has_other_form(*was, column);
        // Its later messages would not have the key of its earlier ones.
        if (is_key && (is_reformed || (is_renamed && goes_by_types)))
            return {Extent::Other};
        target.previous_names.push_back(is_renamed ? was->name : "");
        if (((is_new || is_renamed) && std::ranges::count(old.columns, std::string_view(column.name)) > 0) ||
            (!is_new && column.has_other_values && !is_widened))
            return {Extent::Other};
        if (is_new || is_renamed || is_widened || is_reformed)
            evolution.extent = Extent::Additive;
        // A table at the destination may have had a column of that name, with values of its own.
        evolution.needs_rows |= (column.has_other_values && !column.is_only_widened) || is_reformed ||
                                ((is_new || is_renamed) && !generation.is_for_log());
    }
    return evolution.extent == Extent::Unnoticed && target.maps_like(old) ? Evolution{Extent::Other} : evolution;
}

} // namespace

Evolved evolve(Generation &generation, int64 position, bool is_asked) {
    const relay::Standing &standing = generation.standing;
    Targets old = generation.targets(), targets;
    if (position <= old.evolved_through || generation.awaits_snapshot() || generation.definition.is_staged ||
        Generation::find(generation.definition.name, true))
        return Evolved::No;
    relay::SchemaVersion version = relay::schema_version_at(standing.group.stream, position);
    bool is_early = version.position != position;
    if (is_early)
        version = relay::schema_version_after(standing.group.stream, position).value_or(version);
    bool is_latest = relay::is_same_shape(standing.selection.applied_to(version.shape), generation.present_shape());
    bool evolves = generation.settings().on_schema_change == OnSchemaChange::Evolve;
    if (version.position < position)
        return evolves && !is_latest ? Evolved::NotYet : Evolved::No;
    pg::Options options;
    if (pg::attempt_on_data([&] {
            Plan plan = plan_like(generation, pg::Options());
            options = plan.definition.options = with_new_names(plan.definition.options, old, version.shape);
            targets = map_plan(plan, relay::present_part(version.shape)).targets;
        }))
        return Evolved::No;

    relay::Shape before = relay::schema_version_at(standing.group.stream, version.position - 1).shape;
    Extent extent = std::ranges::all_of(old.all, [&](const Target &target) { return targets.find(target.table); })
                        ? Extent::None
                        : Extent::Other;
    pg::Vector<Oid> to_backfill, tallied = settle_tallies(generation), unfilled = generation.unfilled_tables();
    bool is_stuck = is_early;
    for (Target &target : targets.all) {
        const relay::Table &table = *version.shape.find(target.table), *was = before.find(target.table);
        const Target *known = old.find(target.table);
        Evolution evolution =
            known && was ? compare(*known, *was, target, table, generation) : Evolution{Extent::Additive, true};
        target.tenure = known ? known->tenure : Target::Tenure::New;
        target.kept_from = known ? known->kept_from : 0;
        // Rows may have shared a key while it had no index. A shape shows the loss only of the table's own key. The
        // backfill that mends them would come after any later marker, which may be one to pause at.
        if (known && target.unique_index != known->unique_index && options.object("key").has(table.name)) {
            evolution.needs_rows = true;
            is_stuck |= !is_latest;
        }
        // A tally knows rows by the columns that the mapping had.
        is_stuck |= tallied.contains(target.table)
                        ? evolution.needs_rows || evolution.extent > Extent::Unnoticed
                        : (evolution.needs_rows || unfilled.contains(target.table)) && !target.has_key_index();
        extent = std::max(extent, evolution.extent);
        if (evolution.needs_rows)
            to_backfill.push_back(target.table);
    }
    bool may_add = evolves || (is_asked && targets.all.size() > 1);
    if (extent == Extent::Other || (extent == Extent::Additive ? !may_add : is_early))
        return Evolved::No;
    // A rebuild would also take any later change, which may be one to pause at.
    if (is_stuck)
        return may_add && is_latest ? Evolved::OnlyByRebuild : Evolved::No;

    pg::lock(pg::Lock::Cursor, generation.id(), ExclusiveLock);
    for (Oid table : to_backfill)
        relay::ask_for_insertion(standing.group, table);
    targets.retired = old.retired;
    targets.evolved_through = position;
    generation.definition.options = options;
    generation.stored_targets = targets.datum();
    generation.earliest_version = generation.written_version;
    generation.restart_comparison();
    generation.halt = Halt::None;
    generation.revision++;
    generation.store();
    // Or after a crash the destination would have columns that the sync does not know of.
    ForceSyncCommit();
    summon_at_commit(generation.id());
    return Evolved::Yes;
}

} // namespace trickle::sync
