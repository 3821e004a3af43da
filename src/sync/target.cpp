#include "sync/target.hpp"

#include "relay/text.hpp"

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

} // namespace

bool Target::maps_like(const Target &other) const {
    return table == other.table && fingerprint == other.fingerprint && agree(foundations, other.foundations);
}

bool Target::has_lineage_of(const Target &other) const {
    return keeper == other.keeper && agree(collations, other.collations) &&
           std::ranges::equal(inputs, other.inputs, {}, &Input::number, &Input::number);
}

void Target::take_lineage_of(const Target &other) {
    keeper = other.keeper;
    tenure = other.tenure;
    for (Input &input : inputs)
        if (const Input *old = std::ranges::find(other.inputs, std::string_view(input.name), &Input::name);
            old != other.inputs.end())
            input.number = old->number;
}

Targets Targets::from(Datum stored) {
    Targets targets;
    for (const relay::Options &each : relay::Options(stored).objects("targets")) {
        Target &target = targets.all.push_back({.table = atooid(each.text("table")),
                                                .source = each.string("source"),
                                                .name = each.string("name"),
                                                .is_named = each.flag("is_named"),
                                                .columns = each.strings("columns"),
                                                .types = each.strings("types"),
                                                .is_keyed = each.has("key"),
                                                .key_may_be_null = each.flag("key_may_be_null"),
                                                .fingerprint = strtou64(each.string("fingerprint"), nullptr, 16),
                                                .foundations = from_hex(each.string("foundations")),
                                                .collations = from_hex(each.string("collations")),
                                                .keeper = atooid(each.text("keeper"))});
        target.tenure = static_cast<Target::Tenure>(each.keyword("tenure", tenure_names));
        for (const relay::Options &input : each.objects("inputs"))
            target.inputs.push_back({input.string("name"), input.integer("number", 0)});
        for (std::string_view name : each.strings("key"))
            target.key.push_back(static_cast<int32>(std::ranges::find(target.columns, name) - target.columns.begin()));
    }
    return targets;
}

Datum Targets::datum() const {
    pg::Vector<Json> described;
    uint64 sum = 0;
    for (const Target &target : all) {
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
                                          {"columns", relay::string_array(target.columns)},
                                          {"types", relay::string_array(target.types)},
                                          {"key", target.is_keyed ? relay::string_array(key) : Json{"null"}},
                                          {"key_may_be_null", Json::boolean(target.key_may_be_null)},
                                          {"fingerprint", hex(target.fingerprint)},
                                          {"foundations", hex(target.foundations)},
                                          {"collations", hex(target.collations)},
                                          {"keeper", Json::number(target.keeper)},
                                          {"tenure", Json::string(tenure_names[static_cast<int>(target.tenure)])},
                                          {"inputs", Json::array(inputs)}}));
        sum += target.fingerprint;
    }
    return Json::object({{"targets", Json::array(described)}, {"fingerprint", hex(sum)}}).jsonb();
}

const Target *Targets::find(Oid table) const {
    const Target *found = std::ranges::find(all, table, &Target::table);
    return found == all.end() ? nullptr : found;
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
