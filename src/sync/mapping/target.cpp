#include "sync/mapping/target.hpp"

#include "pg/values/json.hpp"

namespace trickle::sync {

namespace {

using pg::Json;

/// The first is also that of a target which was stored with none.
constexpr const char *tenure_names[] = {"HELD", "NEW", "INHERITED"};

Json hex(uint64 number) {
    return Json::string(psprintf("%016llx", static_cast<unsigned long long>(number)));
}

Json hex(std::optional<uint64> number) {
    return number ? hex(*number) : Json{"null"};
}

std::optional<uint64> from_hex(const char *text) {
    return text ? std::optional(strtou64(text, nullptr, 16)) : std::nullopt;
}

bool agree(std::optional<uint64> a, std::optional<uint64> b) {
    return !a || !b || a == b;
}

Target target_from(const pg::Options &stored) {
    Target target{.table = atooid(stored.text("table")),
                  .source = stored.string("source"),
                  .name = stored.string("name"),
                  .is_named = stored.flag("is_named"),
                  .columns = stored.strings("columns"),
                  .types = stored.strings("types"),
                  .is_keyed = stored.has("key"),
                  .key_may_be_null = stored.flag("key_may_be_null"),
                  .fingerprint = strtou64(stored.string("fingerprint"), nullptr, 16),
                  .foundations = from_hex(stored.string("foundations")),
                  .surroundings = from_hex(stored.string("surroundings")),
                  .unique_index = atooid(stored.text("keeper")),
                  .tenure = static_cast<Target::Tenure>(stored.keyword("tenure", tenure_names)),
                  .kept_from = stored.has("kept_from") ? strtoi64(stored.text("kept_from"), nullptr, 10) : 0,
                  .options = stored.object("options"),
                  .previous_names = stored.strings("previous_names")};
    for (const pg::Options &input : stored.objects("inputs"))
        target.inputs.push_back({input.string("name"), input.integer("number", 0)});
    for (std::string_view name : stored.strings("key"))
        target.key.push_back(static_cast<int32>(std::ranges::find(target.columns, name) - target.columns.begin()));
    return target;
}

Json json_of(const pg::Vector<Target> &targets) {
    pg::Vector<Json> described;
    for (const Target &target : targets) {
        pg::Vector<const char *> key;
        for (int column : target.key)
            key.push_back(target.columns[column]);
        pg::Vector<Json> inputs;
        for (const Target::Input &input : target.inputs)
            inputs.push_back(
                Json::object({{"name", Json::string(input.name)}, {"number", Json::number(input.number)}}));
        described.push_back(Json::object({{"table", Json::number(target.table)},
                                          {"source", Json::string(target.source)},
                                          {"name", Json::string(target.name)},
                                          {"is_named", Json::boolean(target.is_named)},
                                          {"columns", pg::string_array(target.columns)},
                                          {"types", pg::string_array(target.types)},
                                          {"key", target.is_keyed ? pg::string_array(key) : Json{"null"}},
                                          {"key_may_be_null", Json::boolean(target.key_may_be_null)},
                                          {"fingerprint", hex(target.fingerprint)},
                                          {"foundations", hex(target.foundations)},
                                          {"surroundings", hex(target.surroundings)},
                                          {"keeper", Json::number(target.unique_index)},
                                          {"tenure", Json::string(tenure_names[static_cast<int>(target.tenure)])},
                                          {"kept_from", Json::number(target.kept_from)},
                                          {"inputs", Json::array(inputs)},
                                          {"options", target.options.json()},
                                          {"previous_names", pg::string_array(target.previous_names)}}));
    }
    return Json::array(described);
}

} // namespace

bool Target::maps_like(const Target &other) const {
    return table == other.table && fingerprint == other.fingerprint && agree(foundations, other.foundations);
}

bool Target::has_lineage_of(const Target &other) const {
    return unique_index == other.unique_index && agree(surroundings, other.surroundings) &&
           std::ranges::equal(inputs, other.inputs, {}, &Input::number, &Input::number);
}

Oid Target::key_index() const {
    Oid of_constraint = get_constraint_index(unique_index),
        index = OidIsValid(of_constraint) ? of_constraint : unique_index;
    HeapTuple row = SearchSysCacheCopy1(RELOID, index);
    return row && pg::form_of<FormData_pg_class>(row).relam == BTREE_AM_OID ? index : InvalidOid;
}

void Target::take_lineage_of(const Target &other) {
    unique_index = other.unique_index;
    tenure = other.tenure;
    kept_from = other.kept_from;
    for (Input &input : inputs)
        if (const Input *old = std::ranges::find(other.inputs, std::string_view(input.name), &Input::name);
            old != other.inputs.end())
            input.number = old->number;
}

Targets Targets::from(Datum stored) {
    Targets targets;
    for (const pg::Options &each : pg::Options(stored).objects("targets"))
        targets.all.push_back(target_from(each));
    for (const pg::Options &each : pg::Options(stored).objects("retired"))
        targets.retired.push_back(target_from(each));
    if (const char *position = pg::Options(stored).text("evolved_through"))
        targets.evolved_through = strtoi64(position, nullptr, 10);
    return targets;
}

Datum Targets::datum() const {
    uint64 sum = 0;
    for (const Target &target : all)
        sum += target.fingerprint;
    return Json::object({{"targets", json_of(all)},
                         {"retired", json_of(retired)},
                         {"fingerprint", hex(sum)},
                         {"evolved_through", Json::number(evolved_through)}})
        .jsonb();
}

const Target *Targets::find(Oid table) const {
    const Target *found = std::ranges::find(all, table, &Target::table);
    return found == all.end() ? nullptr : found;
}

pg::Vector<Oid> Targets::kept_tables() const {
    pg::Vector<Oid> tables;
    for (const Target &target : all)
        if (target.kept_from != 0)
            tables.push_back(target.table);
    return tables;
}

void Targets::change_tenures(Target::Tenure from, Target::Tenure to) {
    for (Target &target : all)
        target.tenure = target.tenure == from ? to : target.tenure;
}

void Targets::take_tenures_of(const Targets &earlier) {
    for (Target &target : all)
        for (const Target &other : earlier.all)
            if (target.tenure == Target::Tenure::New && strcmp(target.name, other.name) == 0)
                target.tenure = other.tenure;
}

bool Targets::is_same_as(const Targets &other) const {
    return std::ranges::equal(all, other.all, &Target::maps_like);
}

} // namespace trickle::sync
