#include "plan/rewrites/settle.hpp"

#include "pg/values/values.hpp"
#include "plan/dependencies/purity.hpp"
#include "plan/stages/calls.hpp"
#include "plan/stages/types.hpp"
#include "pg/catalog/catalog.hpp"
#include "plan/dependencies/foundations.hpp"
#include "pg/ddl/ddl.hpp"
#include "plan/dependencies/labels.hpp"

extern "C" {
#include "parser/parse_coerce.h"
#include "utils/json.h"
}

namespace trickle::plan {

namespace {

constexpr std::string_view trigram_prefix = "pg_trgm.";

/// For a function in C: its library's name without a directory, then its own.
std::string_view symbol_of(Oid function) {
    HeapTuple row = function >= FirstNormalObjectId ? SearchSysCacheCopy1(PROCOID, function) : nullptr;
    if (row == nullptr || pg::form_of<FormData_pg_proc>(row).prolang != ClanguageId)
        return {};
    bool is_null;
    const char *path = TextDatumGetCString(SysCacheGetAttr(PROCOID, row, Anum_pg_proc_probin, &is_null));
    const char *slash = strrchr(path, '/');
    return psprintf("%s:%s", slash ? slash + 1 : path,
                    TextDatumGetCString(SysCacheGetAttr(PROCOID, row, Anum_pg_proc_prosrc, &is_null)));
}

Oid function_of(Node *node) {
    return IsA(node, FuncExpr) ? castNode(FuncExpr, node)->funcid
           : IsA(node, OpExpr) ? get_opcode(castNode(OpExpr, node)->opno)
                               : InvalidOid;
}

/// The setting that it reads, if it is one of the operators %, <% and <<% or their like.
const char *threshold_of(Oid function) {
    std::string_view symbol = symbol_of(function);
    if (!symbol.starts_with("pg_trgm:") || !symbol.ends_with("_op") || func_volatile(function) != PROVOLATILE_STABLE)
        return nullptr;
    symbol.remove_prefix(trigram_prefix.size());
    return symbol.starts_with("strict_") ? "pg_trgm.strict_word_similarity_threshold"
           : symbol.starts_with("word_") ? "pg_trgm.word_similarity_threshold"
                                         : "pg_trgm.similarity_threshold";
}

enum class Reading { Constant, Temporal, Unknown };

/// What turning text into a value of the type depends on, besides the text and what a fingerprint covers.
Reading reading_of(Oid whole) {
    Reading reading = Reading::Constant;
    for (Oid type : types_in(pg::ColumnType{whole}.null())) {
        Oid input, parameter;
        getTypeInputInfo(type, &input, &parameter);
        if (type == DATEOID || type == TIMEOID || type == TIMESTAMPOID || type == TIMESTAMPTZOID)
            reading = Reading::Temporal;
        else if ((get_typtype(type) == TYPTYPE_PSEUDO || (get_typtype(type) == TYPTYPE_BASE && !type_is_array(type))) &&
                 type != INTERVALOID && type != MONEYOID && type != XMLOID &&
                 func_volatile(input) != PROVOLATILE_IMMUTABLE)
            return Reading::Unknown;
    }
    return reading;
}

Node *text_const(const char *string) {
    return pg::node(makeConst(TEXTOID, -1, DEFAULT_COLLATION_OID, -1, CStringGetTextDatum(string), false, false));
}

Node *cast(Node *value, Oid type) {
    return pg::with_collation(
        coerce_to_target_type(nullptr, value, exprType(value), type, -1, COERCION_EXPLICIT, COERCE_EXPLICIT_CAST, -1),
        get_typcollation(type));
}

/// `words` is the text to look at, or null.
Node *checked(Node *operand, Node *words) {
    return pg::when(call_private("names_no_moment", {TEXTOID}, BOOLOID, list_make1(words ? words : text_const(""))),
                    operand);
}

/// The text that the node looks at, if it is a check.
Node *words_checked_by(Node *node) {
    List *cases = IsA(node, CaseExpr) ? castNode(CaseExpr, node)->args : NIL;
    const auto *test = reinterpret_cast<FuncExpr *>(cases ? linitial_node(CaseWhen, cases)->expr : nullptr);
    return test && IsA(test, FuncExpr) && test->funcid >= FirstNormalObjectId &&
                   test->funcid == pg::find_function(pg::store_schema, "names_no_moment", {TEXTOID})
               ? pg::nth(test->args, 0)
               : nullptr;
}

void settle_cast(CoerceViaIO *node, bool is_searched_with = false) {
    Node *operand = pg::node(node->arg);
    Oid input, parameter;
    getTypeInputInfo(node->resulttype, &input, &parameter);
    Reading reading = is_searched_with ? Reading::Constant : reading_of(node->resulttype);
    const Const *literal = constant(operand);
    if (func_volatile(input) == PROVOLATILE_IMMUTABLE || reading == Reading::Unknown ||
        !prints_the_same(exprType(operand)) || exprType(operand) == RECORDOID)
        return;
    bool looks = reading == Reading::Temporal;
    if (looks && literal && literal->consttype == TEXTOID) {
        if (names_a_moment(pg::payload(literal->constvalue)))
            return;
        looks = false;
    }
    if (!looks || !expression_returns_set(operand))
        node->arg = pg::expr(checked(operand, looks ? cast(pg::copy(operand), TEXTOID) : nullptr));
}

/// For jsonb_to_record() and its like, whose document is the argument with this number.
void settle_record(FuncExpr *call, int number, TupleDesc fields) {
    Node *&document = pg::each<Node>(call->args)[number], *words = nullptr;
    for (int i = 0; i < fields->natts; i++) {
        Form_pg_attribute field = TupleDescAttr(fields, i);
        Reading reading = field->attisdropped ? Reading::Constant : reading_of(field->atttypid);
        if (reading == Reading::Unknown || expression_returns_set(document))
            return;
        if (reading == Reading::Constant)
            continue;
        StringInfo path = makeStringInfo();
        appendStringInfoString(path, "$.");
        escape_json(path, NameStr(field->attname));
        Node *values =
            pg::call(F_JSONB_PATH_QUERY_ARRAY, JSONBOID,
                     list_make4(cast(pg::copy(document), JSONBOID), cast(text_const(path->data), JSONPATHOID),
                                cast(text_const("{}"), JSONBOID), pg::bool_const(true)));
        words = words ? pg::call(F_JSONB_CONCAT, JSONBOID, list_make2(words, values)) : values;
    }
    document = checked(document, words ? cast(words, TEXTOID) : nullptr);
}

bool reads_pinned_setting(const FuncExpr *call) {
    const Const *name = constant(pg::nth(call->args, 0));
    return name && std::ranges::any_of(pinned_settings(), [&](const char *pinned) {
               return pg_strcasecmp(pinned, TextDatumGetCString(name->constvalue)) == 0;
           });
}

/// `item` is the item of a FROM list that the call is, if any.
void settle_call(Node *node, const RangeTblFunction *item) {
    Oid function = function_of(node);
    // The fingerprint has every configuration's name then.
    if (Node *first = IsA(node, FuncExpr) && operands_of(node) ? pg::nth(operands_of(node), 0) : nullptr;
        first && IsA(first, CoerceViaIO) && exprType(first) == REGCONFIGOID && !is_settled_call(first))
        settle_cast(castNode(CoerceViaIO, first), true);
    if (!OidIsValid(function) || func_volatile(function) != PROVOLATILE_STABLE || is_settled_call(node))
        return;
    auto *call = reinterpret_cast<FuncExpr *>(node);
    std::string_view name = IsA(node, FuncExpr) && function < FirstGenbkiObjectId ? get_func_name(function) : "";
    if (name.starts_with("json") && name.find("_populate_record") != name.npos &&
        type_is_rowtype(call->funcresulttype) && call->funcresulttype != RECORDOID) {
        settle_record(call, 1, lookup_rowtype_tupdesc_copy(getBaseType(call->funcresulttype), -1));
    } else if (name.starts_with("json") && name.find("_to_record") != name.npos && item) {
        settle_record(
            call, 0,
            BuildDescFromLists(item->funccolnames, item->funccoltypes, item->funccoltypmods, item->funccolcollations));
    } else if (name == "enum_range" || name == "enum_first" || name == "enum_last" || name == "ts_headline" ||
               name.ends_with("_to_tsvector") || (name == "current_setting" && reads_pinned_setting(call)) ||
               threshold_of(function) || symbol_of(function) == "unaccent:unaccent_dict") {
        Node *&operand = pg::each<Node>(operands_of(node)).back();
        operand = expression_returns_set(operand) ? operand : checked(operand, nullptr);
    }
}

/// Users' functions whose bodies show that they only compute, whatever their labels say.
class Bodies {
  public:
    /// Returns whether the node calls any that lack the label, and no other that does.
    bool settle(Node *node) {
        if (operands_of(node) == NIL || IsA(node, CoerceViaIO) || is_settled_call(node))
            return false;
        unlabelled_ = 0;
        auto is_unknown = [](Oid function, void *self) {
            return !static_cast<Bodies *>(self)->only_computes(function);
        };
        if (any_function_of(node, is_unknown, this) || unlabelled_ == 0)
            return false;
        Node *&operand = IsA(node, Aggref)
                             ? reinterpret_cast<Node *&>(linitial_node(TargetEntry, castNode(Aggref, node)->args)->expr)
                             : pg::each<Node>(operands_of(node))[0];
        if (!expression_returns_set(operand) && !IsA(operand, NamedArgExpr))
            operand = checked(operand, nullptr);
        return true;
    }

  private:
    bool only_computes(Oid function) {
        if (volatility_of(function) == PROVOLATILE_IMMUTABLE)
            return true;
        unlabelled_++;
        if (int index = seen_.intern(function); index == verdicts_.size()) {
            Foundations found = has_readable_body(function) ? foundations_of(pg::call(function, VOIDOID, NIL))
                                                            : Foundations{.is_restless = true};
            verdicts_.push_back(!found.is_restless && found.tables.empty());
        }
        return verdicts_[seen_.index_of(function)];
    }

    pg::Vector<Oid> seen_;
    pg::Vector<bool> verdicts_;
    int unlabelled_ = 0;
};

} // namespace

Node *with_calls_settled(Node *original) {
    Node *query = pg::copy(original);
    Bodies bodies;
    // The innermost first, since a check copies its operand.
    pg::Vector<Node *> nodes;
    pg::each_node(query, [&](Node *node, int) { nodes.push_back(node); });
    std::reverse(nodes.begin(), nodes.end());
    for (Node *node : nodes)
        if (IsA(node, CoerceViaIO))
            settle_cast(castNode(CoerceViaIO, node));
        else if (IsA(node, RangeTblFunction))
            settle_call(castNode(RangeTblFunction, node)->funcexpr, castNode(RangeTblFunction, node));
        else if (!bodies.settle(node))
            settle_call(node, nullptr);
    return query;
}

bool is_settled_call(Node *node) {
    return std::ranges::any_of(pg::each<Node>(operands_of(node)), words_checked_by);
}

bool checks_input(const void *tree) {
    return pg::any_node(tree,
                        [](Node *node, int) { return words_checked_by(node) && !IsA(words_checked_by(node), Const); });
}

Node *without_checks(Node *tree, bool all) {
    return pg::rewrite_deep(tree, [&](Node *node, int) -> Node * {
        Node *words = words_checked_by(node);
        if (words == nullptr || (!all && IsA(words, Const)))
            return nullptr;
        return without_checks(pg::node(linitial_node(CaseWhen, castNode(CaseExpr, node)->args)->result), all);
    });
}

pg::Vector<const char *> extension_settings_in(const void *tree) {
    pg::Vector<const char *> names;
    pg::each_node(tree, [&](Node *node, int) {
        if (const char *name = threshold_of(function_of(node))) {
            FmgrInfo loaded;
            fmgr_info(function_of(node), &loaded);
            names.intern(name);
        }
    });
    return names;
}

bool is_extension_setting(std::string_view setting) {
    return setting.starts_with(trigram_prefix);
}

} // namespace trickle::plan
