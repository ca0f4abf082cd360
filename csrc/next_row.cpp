// Reads a dict of cells as a unit's next step. It must equal `later_rows` in
// ctfast/serving/appending.py, and gives up on a row that needs any filling, warning or error.
#include "next_row.h"

#include <pybind11/stl.h>

#include "checks.h"
#include "columns.h"

namespace py = pybind11;

namespace ctfast {
namespace {

constexpr double kMissing = std::numeric_limits<double>::quiet_NaN();
constexpr float kFarthest = 6;       // FARTHEST in ctfast/engine/nn/columns.py
constexpr float kCurves[] = {2, 8};  // _CURVES in ctfast/engine/nn/memory.py

// How one column's cell is read. The columns are in the order of LastValues.values.
struct Cell {
  // Gives its number or its level's code, or nothing if it is not usual.
  std::optional<double> read(const py::dict& row) const {
    PyObject* found = PyDict_GetItemWithError(row.ptr(), name.ptr());
    if (PyErr_Occurred()) throw py::error_already_set();
    if (!found || found == Py_None) return kMissing;
    py::object cell = py::reinterpret_borrow<py::object>(found);
    const bool is_number =
        PyFloat_Check(found) ||
        (PyIndex_Check(found) && !PySequence_Check(found) && !PyMapping_Check(found));
    if (!coder.is_none() && (is_number || PyUnicode_Check(found))) {
      cell = coder(cell);
    } else if (!is_number) {
      return {};
    }
    const double x = PyFloat_AsDouble(cell.ptr());
    if (PyErr_Occurred()) throw py::error_already_set();
    if (x < low || x > high || (binary && x > 0 && x < 1)) return {};
    if (!PyFloat_Check(found) && std::abs(x) >= 0x1p63) return {};
    return x;
  }

  py::str name;
  py::object coder;  // of a categorical column, or None
  double low, high;
  bool binary, ending, event;
};

// See Memory in ctfast/engine/nn/memory.py.
struct Memory {
  Index signals(Index treatments) const {
    return treatments + std::ssize(kCurves) * std::ssize(doses) + std::ssize(others) + 1;
  }

  std::vector<Index> doses, others;
  std::vector<double> rates;
};

template <class Column>
Index width_of(const std::vector<Column>& columns) {
  Index width = 0;
  for (const auto& column : columns) width += column.width();
  return width;
}

class NextRow {
 public:
  // `pending` counts the results that follow a row's step, which only within-row timing has.
  NextRow(const Columns& columns, const std::vector<Cell>& cells, const Memory& memory,
          Index pending, bool same_row, bool fills)
      : columns_(columns),
        cells_(cells),
        memory_(memory),
        pending_(pending),
        same_row_(same_row),
        fills_(fills),
        given_(std::ssize(columns.treatments)),
        statics_(std::ssize(cells) - columns.statics),
        covariates_(statics_ - std::ssize(columns.covariates)) {
    for (const Treatment& x : columns.treatments) treatment_inputs_ += x.width;
    covariate_inputs_ = treatment_inputs_ + width_of(columns.outcomes);
    static_inputs_ = covariate_inputs_ + width_of(columns.covariates);
    require(columns.statics >= 0 && covariates_ >= given_ + std::ssize(columns.outcomes),
            "each column must have a cell");
    require(pending == 0 || pending == covariates_ - given_, "all results or none are pending");
    for (const auto& inputs : {memory.doses, memory.others}) {
      for (Index k : inputs) require(k >= 0 && k < static_inputs_, "a signal must be an input");
    }
  }

  // Takes a UnitRecord's last_row, inputs and sums. Gives None, or else the last_row, the new
  // step's inputs, the sums and the values of the unit after that row.
  py::object after(const py::dict& row, const Array& last_row, const Array& inputs,
                   const Array& sums) const {
    const Index count = std::ssize(cells_), packed = count + 2 * (pending_ + given_);
    const Index kept = std::ssize(memory_.rates) * memory_.signals(treatment_inputs_);
    const double* last = input<double>("last_row", last_row, {packed});
    const double* old_sums = input<double>("sums", sums, {kept});
    const float* old_inputs = input("inputs", inputs, {kAny, kAny});
    const Index width = inputs.shape(1);
    require(inputs.shape(0) >= 1 && width >= static_inputs_, "inputs must hold a whole step");

    std::vector<double> x(count);
    for (Index k = 0; k < count; ++k) {
      const std::optional<double> cell = cells_[k].read(row);
      if (!cell) return py::none();
      x[k] = *cell;
    }
    std::vector<double> step = x;
    std::copy_n(last + count, pending_, step.begin() + given_);  // the results of the row before
    const double* before = same_row_ ? x.data() : last;
    if (!is_usual(step, before, last)) return py::none();

    py::array_t<double> new_row(packed), new_sums(kept);
    py::array_t<float> new_inputs({Index{1}, width}), values(width + kept);
    pack(new_row.mutable_data(), x, step, before, last);
    std::copy_n(old_inputs + inputs.size() - width, width, new_inputs.mutable_data());
    encode(new_inputs.mutable_data(), new_row.data(), step, before, last);
    std::copy_n(new_inputs.data(), width, values.mutable_data());
    remember(values.mutable_data(), new_sums.mutable_data(), old_sums);
    std::copy_n(new_sums.data(), kept, values.mutable_data() + width);
    return py::make_tuple(new_row, new_inputs, new_sums, values);
  }

 private:
  using Values = std::vector<double>;

  bool is_usual(const Values& step, const double* before, const double* last) const {
    for (Index k = 0; k < given_; ++k) {
      // A last row may lack its treatment, or have a level that training did not see.
      if (!(before[k] >= cells_[k].low) || (fills_ && std::isnan(step[k]))) return false;
    }
    for (Index k = given_; k < covariates_; ++k) {
      if (cells_[k].ending && (step[k] == 1 || last[k] == 1)) return false;
      if (cells_[k].event && step[k] != 0) return false;
    }
    for (Index k = statics_; k < std::ssize(cells_); ++k) {
      if (!std::isnan(step[k]) && step[k] != last[k]) return false;
    }
    return true;
  }

  // Writes the fields of LastValues in turn.
  void pack(double* to, const Values& x, const Values& step, const double* before,
            const double* last) const {
    for (Index k = 0; k < std::ssize(step); ++k) {
      *to++ = k >= given_ && std::isnan(step[k]) ? last[k] : step[k];
    }
    to = std::copy_n(x.begin() + given_, pending_, to);
    for (Index k = 0; k < given_ + pending_; ++k) *to++ = std::isnan(x[k]) && !same_row_;
    std::copy_n(before, given_, to);
  }

  // Writes the three streams' inputs, as Columns.step_inputs does.
  void encode(float* to, const double* carried, const Values& step, const double* before,
              const double* last) const {
    Index k = 0;
    for (const Treatment& x : columns_.treatments) {
      x.write(to, before[k++]);
      to += x.width;
    }
    for (const Outcome& y : columns_.outcomes) {
      y.write(to, 1, carried[k], last[k], std::isnan(step[k]));
      to += y.width();
      ++k;
    }
    k = covariates_;
    for (const Covariate& x : columns_.covariates) {
      x.write(to, carried[k], std::isnan(step[k]));
      to += x.width();
      ++k;
    }
  }

  // Straightens a step's inputs in place, and takes the fading sums through that step.
  void remember(float* inputs, double* sums, const double* old_sums) const {
    for (Index k = covariate_inputs_; k < static_inputs_; ++k) {
      const float deviations = Covariate::kKnee * std::sinh(inputs[k] / Covariate::kKnee);
      inputs[k] = std::clamp(deviations, -kFarthest, kFarthest);
    }
    std::vector<float> signals(inputs, inputs + treatment_inputs_);
    for (float steepness : kCurves) {
      for (Index k : memory_.doses)
        signals.push_back(1 - std::exp(-steepness * std::max(inputs[k], 0.0f)));
    }
    for (Index k : memory_.others) signals.push_back(inputs[k]);
    signals.push_back(1);
    for (double rate : memory_.rates) {
      for (float signal : signals) *sums++ = signal + rate * (*old_sums++ - signal);
    }
  }

  Columns columns_;
  std::vector<Cell> cells_;
  Memory memory_;
  Index pending_;
  bool same_row_, fills_;
  Index given_;                             // the number of treatments
  Index statics_, covariates_;              // where their cells begin
  Index treatment_inputs_ = 0;              // how many there are
  Index covariate_inputs_, static_inputs_;  // where they begin
};

}  // namespace

void bind_next_row(py::module_& module) {
  py::class_<Cell>(module, "Cell")
      .def(py::init<py::str, py::object, double, double, bool, bool, bool>());
  py::class_<Memory>(module, "Memory")
      .def(py::init<std::vector<Index>, std::vector<Index>, std::vector<double>>());
  py::class_<NextRow>(module, "NextRow")
      .def(py::init<const Columns&, const std::vector<Cell>&, const Memory&, Index, bool, bool>())
      // By reference, since a pointer to a member would take None for its object.
      .def("after",
           [](const NextRow& self, const py::dict& row, const Array& last_row, const Array& inputs,
              const Array& sums) { return self.after(row, last_row, inputs, sums); });
}

}  // namespace ctfast
