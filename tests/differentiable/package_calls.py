"""Typical calls of installed packages. Each maps three parameters to one number.

`python package_calls.py [WORD ...]` prints whether each gets its gradient, is refused, or is wrong.
A function's name starts with that of its package.
"""

import sys
import traceback
import warnings

import numpy as np
from plain_call import assert_right, functions_of

import gradbridge as gb

T = np.linspace(0.1, 2.0, 6)
DATA = np.array([0.3, -0.8, 1.4, 0.2, 0.9, -0.1, 2.0, 1.1, 0.4, -0.5, 0.7, 1.6])
IMAGE = np.random.default_rng(0).uniform(0.1, 0.4, (8, 8, 3))


def astropy_gaussian(p):
    from astropy.modeling import models

    return models.Gaussian1D(p[0], p[1], p[2])(T).sum()


def astropy_compound_model(p):
    from astropy.modeling import models

    return ((models.Lorentz1D(p[0], p[1], 0.5) + models.Linear1D(p[2], 1))(T) ** 2).sum()


def astropy_polynomial(p):
    from astropy.modeling import models

    return models.Polynomial1D(2, c0=p[0], c1=p[1], c2=p[2])(T).prod()


def astropy_black_body(p):
    from astropy import units as u
    from astropy.modeling import models

    return 1e5 * models.BlackBody(4000 * p[1] * u.K)(T * u.um).value.sum()


def astropy_units(p):
    from astropy import units as u

    speed = (p * u.km) / (T[:3] * u.hour)
    return np.sqrt((0.5 * p[0] * u.kg * speed**2).sum().to(u.J)).value


def astropy_constants(p):
    from astropy import constants as c
    from astropy import units as u

    period = 2 * np.pi * np.sqrt((p[0] * u.au) ** 3 / (c.G * p[1] * c.M_sun))
    return period.to_value(u.yr) * np.sin(p[2] * u.deg).value


def astropy_equivalencies(p):
    from astropy import units as u

    return np.mean((p * u.um).to(u.eV, equivalencies=u.spectral())).value


def astropy_cosmology(p):
    from astropy.cosmology import FlatLambdaCDM

    return FlatLambdaCDM(H0=100 * p[0], Om0=p[1] / 4).H(p[2]).value


def astropy_coordinates(p):
    from astropy import units as u
    from astropy.coordinates import angular_separation

    return angular_separation(p[0] * u.deg, p[1] * u.deg, p[2] * u.deg, 3 * u.deg).to_value(u.deg)


def astropy_biweight(p):
    from astropy.stats import biweight_location

    return biweight_location(DATA[:11] * p[0] + p[1] * DATA[:11] ** 2)


def control_transfer_function(p):
    import control

    return abs(control.tf([p[0]], [1, p[1], p[2]])(0.7j))


def control_feedback(p):
    import control

    loop = control.feedback(control.tf([p[0], p[1]], [1, 0]) * control.tf([1], [1, p[2], 1]))
    return control.frequency_response(loop, T).magnitude.sum()


def control_step_response(p):
    import control

    system = control.ss([[0, 1], [-p[0], -p[1]]], [[0], [p[2]]], [[1, 0]], 0)
    return control.step_response(system, np.linspace(0, 2, 6)).outputs.sum()


def control_dc_gain(p):
    import control

    return control.ss([[-p[0], 1], [0, -p[1]]], [[0], [p[2]]], [[1, 0]], 0).dcgain()


def control_poles(p):
    import control

    return control.poles(control.tf([1], [1, p[0], p[1]])).real.sum()


def control_lyapunov(p):
    import control

    return control.lyap(np.array([[-p[0], p[2]], [0, -p[1]]]), np.eye(2)).sum()


def _cluster(p):
    from ase import Atoms

    return Atoms("Ar3", [[0, 0, 0], [1 + p[0], 0, 0.1], [0.3, p[1], p[2] / 2]])


def ase_lennard_jones(p):
    from ase.calculators.lj import LennardJones

    atoms = _cluster(p)
    atoms.calc = LennardJones()
    return atoms.get_potential_energy() + atoms.get_forces()[0, 0]


def ase_morse(p):
    from ase.calculators.morse import MorsePotential

    atoms = _cluster(np.array([0.1, 1.0, 1.0]))
    atoms.calc = MorsePotential(epsilon=p[0], r0=p[1], rho0=p[2])
    return atoms.get_potential_energy()


def ase_geometry(p):
    atoms = _cluster(p)
    atoms.rotate(10 * p[0], "z")
    return atoms.get_distance(0, 2) + atoms.get_angle(0, 1, 2) + atoms.get_center_of_mass()[0]


def ase_cell(p):
    from ase.build import bulk

    atoms = bulk("Cu", a=3 + p[0])
    return atoms.get_volume() + atoms.cell.reciprocal()[0, 1]


def skimage_lab(p):
    from skimage.color import rgb2lab

    return rgb2lab(IMAGE * p).mean()


def skimage_gaussian(p):
    from skimage.filters import gaussian, sobel

    return sobel(gaussian((IMAGE * p).sum(-1), 1.0)).sum()


def skimage_similarity(p):
    from skimage.metrics import structural_similarity

    return structural_similarity(IMAGE @ p, IMAGE[..., 0], data_range=1.0)


def skimage_exposure(p):
    from skimage.exposure import adjust_gamma, rescale_intensity

    return rescale_intensity(adjust_gamma(IMAGE[..., 0] + p[0], p[1]), (0, 2)).sum()


def skimage_affine(p):
    from skimage.transform import AffineTransform

    move = AffineTransform(scale=p[0], rotation=p[1], translation=(p[2], 1))
    return (move.inverse(IMAGE[0, :, :2]) ** 2).sum()


def skimage_warp(p):
    from skimage.transform import rotate

    return rotate(IMAGE[..., 0], 10 * p[0]).sum()


def colour_lab(p):
    import colour

    return colour.XYZ_to_Lab(colour.sRGB_to_XYZ(p / 3)) @ T[:3]


def colour_difference(p):
    import colour

    return colour.delta_E(20 * p, [30.0, 10, 20])


def colour_appearance(p):
    import colour

    return colour.XYZ_to_CIECAM02(20 * p, [95.05, 100, 108.88], 318.31, 20).J


def skfem_poisson(p):
    import skfem
    from skfem.helpers import dot, grad

    basis = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP1())
    stiffness = skfem.BilinearForm(lambda u, v, w: (p[0] + p[1] * w.x[0]) * dot(grad(u), grad(v)))
    load = skfem.LinearForm(lambda v, w: p[2] * v)
    system = skfem.condense(stiffness.assemble(basis), load.assemble(basis), D=basis.get_dofs())
    return skfem.solve(*system).sum()


def skfem_functional(p):
    import skfem

    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 3)), skfem.ElementLineP1())
    return skfem.Functional(lambda w: w.u**2 + w.u.grad[0] ** 2).assemble(basis, u=p)


def pandas_series(p):
    import pandas as pd

    series = pd.Series(T)
    return (np.exp(-p[0] * series) * p[1] + p[2]).std()


def pandas_columns(p):
    import pandas as pd

    frame = pd.DataFrame({"t": T, "seen": DATA[:6]})
    frame["model"] = p[0] + p[1] * frame["t"] ** p[2]
    return ((frame["model"] - frame["seen"]) ** 2).mean()


def pandas_selection(p):
    import pandas as pd

    series = pd.Series(p[0] * T + p[1] * T**2, index=list("abcdef"))
    return series[series > 2].sum() + series.loc["b"] * series.iloc[0] + series.cumsum().max()


def pandas_matrix(p):
    import pandas as pd

    frame = pd.DataFrame(DATA.reshape(4, 3), columns=list("xyz"))
    return (frame @ p).abs().sum() + (frame * p).to_numpy().prod(axis=1).sum()


def pandas_shifts(p):
    import pandas as pd

    series = pd.Series(p[0] + np.sin(p[1] * T))
    return (series.shift(1).fillna(0) * series).sum() + series.clip(upper=1.5).sum()


def pandas_alignment(p):
    import pandas as pd

    total = pd.Series(p**2, index=[0, 1, 2]) + pd.Series(T[:3], index=[1, 2, 3])
    return total.sum() + sum(row.a for row in pd.DataFrame({"a": p}).itertuples())


def pandas_rolling(p):
    import pandas as pd

    return pd.Series(p[0] * T ** p[1]).rolling(2).mean().sum()


def xarray_broadcasting(p):
    import xarray as xr

    field = xr.DataArray(p, dims="x") * xr.DataArray(T, dims="t", coords={"t": T})
    return float(np.sin(field).mean("x").sel(t=T[2]))


def xarray_rolling(p):
    import xarray as xr

    return xr.DataArray(np.outer(p, T) ** 2, dims=("x", "t")).rolling(t=2).mean().sum().item()


def xarray_weighted(p):
    import xarray as xr

    field = xr.DataArray(np.outer(p, T), dims=("x", "t"), coords={"t": T})
    return float(field.weighted(xr.DataArray(p, dims="x")).mean("x").integrate("t"))


def xarray_interpolation(p):
    import xarray as xr

    return float(xr.DataArray(p**2, dims="x", coords={"x": [0.0, 1, 2]}).interp(x=[0.4, 1.5]).sum())


def xarray_groups(p):
    import xarray as xr

    data = xr.Dataset({"u": ("t", p[0] * T ** p[1])}, coords={"kind": ("t", [0, 1, 0, 1, 1, 0])})
    return float((data.groupby("kind").mean()["u"] ** 2).sum())


def pvlib_irradiance(p):
    import pvlib

    sun = np.array([20.0, 50, 70]), np.array([120.0, 170, 220])
    total = pvlib.irradiance.get_total_irradiance(30 * p[0], 130 * p[1], *sun, 800, 600, 100 * p[2])
    return total["poa_global"].sum()


def pvlib_power(p):
    import pandas as pd
    import pvlib

    light = pd.Series([200.0, 600, 900])
    heat = pvlib.temperature.faiman(light, 20, 2, u0=30 * p[0])
    direct = pvlib.pvsystem.pvwatts_dc(light, heat, 200 * p[1], -0.002 * p[2])
    return pvlib.inverter.pvwatts(direct, 300).sum()


def pvlib_single_diode(p):
    import pvlib

    return pvlib.pvsystem.i_from_v(10 * T, 7 * p[0], 1e-9, 0.3 * p[1], 300, p[2]).sum()


def pvlib_clear_sky(p):
    import pvlib

    return pvlib.clearsky.ineichen(30 * T, p[1], 2 * p[2], altitude=100 * p[0])["ghi"].sum()


def numba_loop(p):
    import numba

    @numba.njit
    def decay(rate, start):
        u = np.empty(5, numba.float64)
        u[0] = start
        for i in numba.prange(4):
            u[i + 1] = u[i] * np.exp(-rate)
        return u

    return decay(p[0], p[1]) @ decay(0.5, 1.0)


def numba_ufunc(p):
    import numba

    return numba.vectorize(lambda a, b: a * b if a > 1 else a + b)(T, p[0]).sum()


def numba_generalised_ufunc(p):
    import numba

    @numba.guvectorize(["f8[:], f8[:]"], "(n)->(n)")
    def double(values, out):
        out[:] = 2 * values

    return double(p).sum()


def statsmodels_likelihood(p):
    import statsmodels.api as sm

    return sm.Logit(DATA > 0.5, np.vander(DATA[::-1], 3)).loglike(p)


def statsmodels_regression(p):
    import statsmodels.api as sm

    return sm.OLS(DATA, np.column_stack([np.exp(p[0] * DATA[::-1]), np.ones(12)])).fit().ssr


def statsmodels_autocorrelation(p):
    from statsmodels.tsa.stattools import acf

    return acf(DATA + p[0] * np.sin(p[1] * np.arange(12)), nlags=3).sum()


def pint_conversion(p):
    import pint

    units = pint.get_application_registry()
    return np.sqrt((p * units.km / (2 * units.hour)).to("m/s") ** 2).sum().magnitude


def networkx_shortest_path(p):
    import networkx as nx

    graph = nx.Graph()
    graph.add_weighted_edges_from([(0, 1, p[0]), (1, 2, p[1] ** 2), (0, 2, 2 * p[2])])
    return nx.dijkstra_path_length(graph, 0, 2) + nx.to_numpy_array(graph).sum()


def filterpy_kalman(p):
    from filterpy.kalman import KalmanFilter

    tracker = KalmanFilter(2, 1)
    tracker.F, tracker.H = np.array([[1.0, 1], [0, 1]]), np.array([[1.0, 0]])
    tracker.Q *= p[0]
    tracker.R *= p[1]
    total = 0
    for z in DATA[:4]:
        tracker.predict()
        tracker.update(z)
        total += tracker.log_likelihood
    return total


def librosa_spectrum(p):
    import librosa

    sound = p[0] * np.sin(p[1] * np.arange(256)) + np.resize(DATA, 256)
    return librosa.power_to_db(np.abs(librosa.stft(sound, n_fft=64)) ** 2).mean()


def sklearn_gaussian_process_kernel(p):
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    return np.linalg.slogdet((p[0] * RBF(p[1]) + WhiteKernel(p[2]))(T[:, None]))[1]


def sklearn_metrics(p):
    from sklearn.metrics import mean_squared_error, r2_score

    model = np.polyval(p, T)
    return mean_squared_error(DATA[:6], model) + r2_score(DATA[:6], model)


def sklearn_ridge(p):
    from sklearn.linear_model import Ridge

    return Ridge(alpha=p[0]).fit(np.vander(T * p[1], 3), DATA[:6]).predict([[1.0, 2, 3]])[0]


def sympy_lambdify(p):
    import sympy

    a, b, c = sympy.symbols("a b c")
    return sympy.lambdify((a, b, c), sympy.Matrix([[a * b, sympy.sin(c)], [1, a]]))(*p).prod()


def outcome(call):
    """ "right", or else "refused" or "wrong" with the error."""
    try:
        assert_right(call)
    except Exception as error:
        verdict = "refused" if isinstance(error, gb.BridgeError) else "wrong"
        return verdict, "".join(traceback.format_exception(error, limit=-4, chain=False))
    return "right", ""


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for call in functions_of(dict(globals())):
        if call is not outcome and any(word in call.__name__ for word in sys.argv[1:] or [""]):
            verdict, details = outcome(call)
            print(call.__name__, verdict, flush=True)
            print(details, end="", file=sys.stderr)
