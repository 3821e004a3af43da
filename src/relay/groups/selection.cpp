#include "relay/groups/selection.hpp"

#include "core/hash.hpp"
#include "pg/trees/nodes.hpp"
#include "relay/control.hpp"
#include "pg/values/json_values.hpp"
#include "relay/groups/condition.hpp"

namespace trickle::relay {

namespace {

struct StoredChoice {
    feed::ConsumerId group;
    Choice choice;
    pg::NullableValue keys = {};
};

const ControlTable<StoredChoice> selections("selection", [](StoredChoice &row, pg::Columns &column) {
    Choice &choice = row.choice;
    column("group_id", row.group);
    column("relation", choice.table);
    column("column_numbers", choice.columns);
    column.null_if_empty("key_columns", choice.key_columns);
    column("keys", row.keys, JSONBOID);
    column("condition", choice.condition);
    column("condition_tree", choice.condition_tree);
    column.null_if_empty("condition_columns", choice.condition_columns.numbers);
    column.null_if_empty("condition_names", choice.condition_columns.names);
    column("partition_table", choice.partition_table);
    column.null_if_empty("partition_columns", choice.partition_columns.numbers);
    column.null_if_empty("partition_names", choice.partition_columns.names);
});

bool is_before(Jsonb *a, Jsonb *b) {
    return compareJsonbContainers(&a->root, &b->root) < 0;
}

void add_keys(Choice &choice, pg::Vector<Jsonb *> keys) {
    keys.keep_if([&](Jsonb *key) { return !choice.wants_key(key); });
    choice.keys.append(keys);
    std::ranges::sort(choice.keys, is_before);
}

/// Through the column's type, so that every way to write a value is the same key.
Jsonb *parse_key(const pg::Options &key, const Table &table, const Bitmapset *columns) {
    pg::Vector<JsonbValue> values;
    for (int number : pg::members(columns)) {
        const Column &column = *table.find_column(number);
        const char *text = key.text(column.name);
        if (text == nullptr || key.keys().size() != table.key.size())
            pg::Options::refuse(
                "keys", psprintf("A key of %s has the members %s.", table.name, Selection::describe_key(table).source));
        Oid input, parameter, collation, type;
        int32 modifier;
        get_atttypetypmodcoll(table.root, column.number, &type, &modifier, &collation);
        getTypeInputInfo(type, &input, &parameter);
        Datum value = OidInputFunctionCall(input, pstrdup(text), parameter, modifier);
        pg::run_with_output_settings(GetUserId(), [&] { values.push_back(pg::JsonType::of(type)->convert(value)); });
    }
    return DatumGetJsonbP(pg::jsonb_datum(pg::json_array(values)));
}

void set_condition(Choice &choice, const char *text, const Table &table) {
    if (text == nullptr)
        pg::Options::refuse("where", "Give a condition for each table, as a string.");
    Node *condition = parse_row_condition(text, table);
    choice.condition = text;
    choice.condition_tree = condition_tree(condition);
    for (const Var *column : pg::each<Var>(pull_var_clause(condition, 0)))
        choice.condition_columns.add(*table.find_column(column->varattno));
}

} // namespace

std::array<bool, std::size(op_names)> selected_ops(const pg::Options &options) {
    std::array<bool, std::size(op_names)> is_selected;
    is_selected.fill(!options.has("ops"));
    pg::Vector<const char *> given = options.strings("ops");
    auto select = [&](const char *name) {
        const auto *found =
            std::ranges::find_if(op_names, [&](const char *op) { return pg_strcasecmp(op, name) == 0; });
        return found != std::end(op_names) && (is_selected[found - op_names] = true);
    };
    if (options.has("ops") && (given.empty() || !std::ranges::all_of(given, select)))
        pg::Options::refuse("ops", psprintf("List some of %s.", pg::joined(op_names)));
    return is_selected;
}

/// A reader needs no privilege on the table's schema, so a name as the stream gives it is not looked up.
const Table &table_named(const char *name, const Shape &shape) {
    const Table *table = std::ranges::find(shape.tables, std::string_view(name), &Table::name);
    if (table == shape.tables.end())
        table = shape.find(RangeVarGetRelid(makeRangeVarFromNameList(pg::parse_qualified_name(name)), NoLock, true));
    if (table == nullptr)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE), errmsg("the stream has no table \"%s\"", name),
                errhint("The view trickle.streams lists its tables."));
    return *table;
}

const Column &column_named(const char *name, const Table &table) {
    const Column *column = std::ranges::find(table.columns, std::string_view(name), &Column::name);
    if (column == table.columns.end() || !column->is_published)
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                errmsg("the stream has no column \"%s\" of table %s", name, table.name),
                errhint("Write the name as it is in the table, with no quotes."));
    return *column;
}

bool Choice::wants(const Table &of, const Column &column) const {
    return !columns || bms_is_member(column.number, *columns) || of.key.contains(column.number);
}

void NamedColumns::add(const Column &column) {
    if (numbers.intern(column.number) == names.size())
        names.push_back(column.name);
}

const Column *NamedColumns::find(int index, const Table &table) const {
    const Column *named = table.find_column(names[index]);
    return named ? named : table.find_column(static_cast<int>(numbers[index]));
}

bool NamedColumns::has(const Column &column, const Table &table) const {
    return std::ranges::any_of(pg::first_numbers(names.size()), [&](int index) {
        const Column *found = find(index, table);
        return found && found->number == column.number;
    });
}

NamedColumns NamedColumns::by_name_alone() const {
    NamedColumns same = {names, numbers.copy()};
    std::ranges::fill(same.numbers, InvalidOid);
    return same;
}

bool Choice::goes_by(const Table &of, const Column &column) const {
    return bms_is_member(column.number, key_columns) || condition_columns.has(column, of) ||
           partition_columns.has(column, of);
}

bool Choice::wants_key(Jsonb *key) const {
    return std::ranges::binary_search(keys, key, is_before);
}

Choice &Selection::choice_to_change(const Table &table) {
    Choice *found = std::ranges::find(choices_, table.root, &Choice::table);
    if (found == choices_.end() && !wants_others_)
        pg::Options::refuse("tables", psprintf("List %s too, since the other options name it.", table.name));
    return found == choices_.end() ? choices_.push_back({table.root}) : *found;
}

Selection Selection::parse(const pg::Options &options, const Shape &shape) {
    Selection selection;
    for (const char *name : options.strings("tables"))
        selection.choice_to_change(table_named(name, shape));
    selection.wants_others_ = !options.has("tables");
    if (selection.choices_.empty() && !selection.wants_others_)
        pg::Options::refuse("tables", "Name at least one, or leave the option out to get all.");

    pg::Options columns = options.object("columns"), keys = options.object("keys");
    for (const char *name : columns.keys()) {
        const Table &table = table_named(name, shape);
        Bitmapset *wanted = nullptr;
        for (const char *column : columns.strings(name))
            wanted = bms_add_member(wanted, column_named(column, table).number);
        selection.choice_to_change(table).columns = wanted;
    }
    for (const char *name : keys.keys()) {
        const Table &table = table_named(name, shape);
        if (table.key.empty())
            pg::Options::refuse("keys", psprintf("Table %s has no key to select by.", table.name));
        Choice &choice = selection.choice_to_change(table);
        for (AttrNumber column : table.key)
            choice.key_columns = bms_add_member(choice.key_columns, column);
        for (const pg::Options &key : keys.objects(name))
            choice.keys.push_back(parse_key(key, table, choice.key_columns));
        std::ranges::sort(choice.keys, is_before);
    }
    pg::Options conditions = options.object("where"), partition_by = options.object("partition_by");
    for (const char *name : conditions.keys()) {
        const Table &table = table_named(name, shape);
        set_condition(selection.choice_to_change(table), conditions.string(name), table);
    }
    for (const char *name : partition_by.keys()) {
        const Table &table = table_named(name, shape);
        Choice &choice = selection.choice_to_change(table);
        for (const char *column : partition_by.strings(name))
            choice.partition_columns.add(column_named(column, table));
        choice.partition_table = table.name;
        if (choice.partition_columns.names.empty())
            pg::Options::refuse("partition_by", psprintf("Name at least one column of %s.", table.name));
    }
    return selection;
}

Selection Selection::load(feed::ConsumerId group, Snapshot snapshot) {
    Selection selection;
    for (const StoredChoice &row : selections.select({group}, snapshot)) {
        if (!OidIsValid(row.choice.table)) {
            selection.wants_others_ = false;
            continue;
        }
        Choice &choice = selection.choices_.push_back(row.choice);
        if (!choice.key_columns || !row.keys)
            continue;
        JsonbContainer *keys = &DatumGetJsonbP(*row.keys)->root;
        for (uint32 i = 0; i < JsonContainerSize(keys); i++)
            choice.keys.push_back(JsonbValueToJsonb(getIthJsonbValueFromContainer(keys, i)));
    }
    return selection;
}

void Selection::store(feed::ConsumerId group) const {
    selections.remove({group});
    if (!wants_others_)
        selections.insert({group, {InvalidOid}});
    for (const Choice &choice : choices_) {
        pg::Vector<JsonbValue> keys;
        for (Jsonb *key : choice.keys)
            keys.push_back(pg::json_tree(PointerGetDatum(key)));
        selections.insert({group, choice, pg::jsonb_datum(pg::json_array(keys))});
    }
}

void Selection::add(const Selection &other) {
    for (const Choice &more : other.choices_) {
        Choice *own = std::ranges::find(choices_, more.table, &Choice::table);
        if (own == choices_.end())
            choices_.push_back(more);
        else if (own != choices_.end() && own->columns && more.columns)
            own->columns = bms_union(*own->columns, *more.columns);
        if (own = std::ranges::find(choices_, more.table, &Choice::table);
            own != choices_.end() && bms_equal(own->key_columns, more.key_columns))
            add_keys(*own, more.keys.copy());
    }
}

void Selection::add_gone(const Selection &other, const Shape &shape) {
    for (const Choice &more : other.choices_)
        if (!wants_others_ && !shape.find(more.table) && !choice_for(more.table))
            choices_.push_back(more);
}

void Selection::partition_like(const Selection &other) {
    for (Choice &choice : choices_) {
        const Choice *old = std::ranges::find_if(other.choices_, [&](const Choice &each) {
            return each.partition_table && pg::is_same_text(each.partition_table, choice.partition_table);
        });
        choice.partition_table = old == other.choices_.end() ? nullptr : old->partition_table;
        choice.partition_columns = choice.partition_table ? old->partition_columns.by_name_alone() : NamedColumns{};
    }
    for (const Choice &old : other.choices_)
        if (old.partition_table && choice_for(old.table)) {
            Choice &choice = choice_to_change({old.table, old.partition_table});
            choice.partition_table = old.partition_table;
            choice.partition_columns = old.partition_columns;
        }
}

void Selection::add_successor(Oid old, const Table &table) {
    const Choice *found = std::ranges::find(choices_, old, &Choice::table);
    if (found == choices_.end())
        return;
    Choice before = *found, choice{table.root};
    auto numbers_of = [&](const Bitmapset *columns) {
        pg::Vector<int> numbers;
        for (int number : pg::members(columns))
            if (const char *name = get_attname(old, static_cast<AttrNumber>(number), true);
                name && get_attnum(old, name) == number)
                numbers.push_back(column_named(name, table).number);
        return numbers;
    };
    if (before.columns)
        choice.columns = pg::set_of(numbers_of(*before.columns));
    pg::Vector<int> key = numbers_of(before.key_columns);
    if (before.key_columns && !std::ranges::is_permutation(key, table.key))
        ereport(ERROR, errcode(ERRCODE_INVALID_COLUMN_REFERENCE),
                errmsg("a group selects rows by a key that table %s does not have", table.name));
    choice.key_columns = pg::set_of(key);
    choice.condition = before.condition;
    choice.condition_columns = before.condition_columns.by_name_alone();
    choice.partition_table = before.partition_table;
    choice.partition_columns = before.partition_columns.by_name_alone();
    for (Jsonb *wanted : before.keys) {
        pg::Vector<JsonbValue> values;
        for (int number : pg::members(choice.key_columns))
            values.push_back(*getIthJsonbValueFromContainer(&wanted->root, key.index_of(number)));
        choice.keys.push_back(DatumGetJsonbP(pg::jsonb_datum(pg::json_array(values))));
    }
    std::ranges::sort(choice.keys, is_before);
    choices_.keep_if([&](const Choice &each) { return each.table != table.root; });
    choices_.push_back(choice);
}

void Selection::add_renamed_keys(Oid type, const char *old_label, const char *new_label) {
    for (Choice &choice : choices_) {
        pg::Vector<Jsonb *> renamed;
        for (Jsonb *key : choice.keys) {
            pg::Vector<JsonbValue> values;
            for (int number : pg::members(choice.key_columns)) {
                JsonbValue &value = values.push_back(*getIthJsonbValueFromContainer(&key->root, values.size()));
                Oid own = get_atttype(choice.table, static_cast<AttrNumber>(number));
                if (OidIsValid(own) && getBaseType(own) == type && value.type == jbvString &&
                    pg::content_of(value) == old_label)
                    value = pg::json_string(new_label);
            }
            renamed.push_back(DatumGetJsonbP(pg::jsonb_datum(pg::json_array(values))));
        }
        add_keys(choice, renamed);
    }
}

Selection Selection::without(std::span<const Oid> tables) const {
    Selection rest = *this;
    rest.left_out_ = tables;
    return rest;
}

Selection Selection::only(Oid table) const {
    Selection one = *this;
    one.only_ = table;
    return one;
}

std::optional<Choice> Selection::choice_for(Oid table) const {
    if (std::ranges::count(left_out_, table) > 0 || only_.value_or(table) != table)
        return std::nullopt;
    if (const Choice *found = std::ranges::find(choices_, table, &Choice::table); found != choices_.end())
        return *found;
    return wants_others_ ? std::optional(Choice{table}) : std::nullopt;
}

pg::Vector<const Column *> Selection::partition_columns(const Table &table) const {
    NamedColumns named = choice_for(table.root).value_or(Choice{}).partition_columns;
    for (const Choice &choice : choices_)
        if (named.names.empty() && pg::is_same_text(choice.partition_table, table.name))
            named = choice.partition_columns.by_name_alone();
    pg::Vector<const Column *> columns;
    for (int i = 0; i < named.names.size(); i++)
        columns.push_back(named.find(i, table));
    for (AttrNumber number : named.names.empty() ? table.key : pg::Vector<AttrNumber>())
        columns.push_back(table.find_column(number));
    columns.keep_if([](const Column *column) { return column != nullptr; });
    return columns;
}

Shape Selection::applied_to(const Shape &shape) const {
    Shape wanted;
    for (const Table &table : shape.tables)
        if (!table.is_gone && choice_for(table.root))
            wanted.tables.push_back(table);
    return wanted;
}

uint64 Selection::tables_fingerprint(const Shape &shape) const {
    core::Digest digest;
    for (const Table &table : applied_to(shape).tables)
        digest.add(table.root);
    return digest.value();
}

uint64 Selection::mapping_fingerprint(const Shape &shape) const {
    core::Digest digest;
    for (const Table &table : applied_to(shape).tables) {
        digest.add(table.name);
        Choice choice = choice_for(table.root).value_or(Choice{});
        for (const Column &column : table.columns)
            if (column.is_published && choice.wants(table, column)) {
                digest.add(column.number);
                digest.add(column.name);
                digest.add(column.type_name);
            }
        for (AttrNumber column : table.key)
            digest.add(column);
    }
    return digest.value();
}

uint64 Selection::routing_fingerprint() const {
    core::Digest digest;
    digest.add(wants_others_);
    for (const Choice &choice : choices_) {
        digest.add(choice.table);
        digest.add(choice.partition_table ? choice.partition_table : "");
        for (int i = 0; i < choice.partition_columns.names.size(); i++) {
            digest.add(choice.partition_columns.names[i]);
            digest.add(choice.partition_columns.numbers[i]);
        }
    }
    return digest.value();
}

bool Selection::has_other_rows(const Table &table) const {
    Choice choice = choice_for(table.root).value_or(Choice{});
    auto shows = [&](const Column &column) {
        return column.has_other_values && column.is_published && choice.uses(table, column);
    };
    return table.has_other_rows && (!table.has_only_other_values || std::ranges::any_of(table.columns, shows));
}

bool Selection::looks_the_same(const Table &old, const Table &table) const {
    auto look_of = [&](const Table &shape) {
        Choice choice = choice_for(shape.root).value_or(Choice{});
        core::Digest digest;
        digest.add(shape.name);
        for (const Column &column : shape.columns)
            if (column.is_published && choice.uses(shape, column)) {
                digest.add(column.number);
                digest.add(choice.wants(shape, column) ? column.name : "");
                digest.add(column.plain_type());
            }
        for (AttrNumber column : shape.key)
            digest.add(column);
        return digest.value();
    };
    return look_of(old) == look_of(table);
}

pg::Json Selection::describe_columns(const Table *old, const Table &table) const {
    Choice choice = choice_for(table.root).value_or(Choice{});
    pg::Vector<pg::Json> columns;
    for (const Column &column : table.columns) {
        const Column *before = !old                      ? nullptr
                               : old->root == table.root ? old->find_column(column.number)
                                                         : old->find_column(column.name);
        if (column.is_published && choice.wants(table, column))
            columns.push_back(pg::Json::object(
                {{"name", pg::Json::string(column.name)},
                 {"type", pg::Json::string(column.type_name)},
                 {"previous_name", pg::Json::string(before && before->is_published ? before->name : nullptr)}}));
    }
    return pg::Json::array(columns);
}

pg::Json Selection::describe_key(const Table &table) {
    pg::Vector<pg::Json> names;
    for (AttrNumber column : table.key)
        names.push_back(pg::Json::string(table.find_column(column)->name));
    return pg::Json::array(names);
}

} // namespace trickle::relay
